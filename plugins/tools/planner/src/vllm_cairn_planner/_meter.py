"""Counting what a step asks of a card, and how long that takes by a roofline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs

from vllm_cairn_planner._cards import Kind


@attrs.frozen
class Work:
    """Of one launch: the bytes that it reads and writes, and the arithmetic of its products."""

    memory_bytes: float
    arithmetic: float = 0
    in_int8: bool = False


@attrs.define
class Tally:
    steps: int = 0
    launches: int = 0
    graph_replays: int = 0
    exchanges: int = 0
    host_waits: int = 0
    memory_bytes: float = 0
    exchanged_bytes: float = 0
    arithmetic: float = 0
    seconds: float = 0


class Meter:
    """Nothing is taken to overlap: a step lasts as long as its launches and exchanges together."""

    def __init__(self, kind: Kind) -> None:
        self.rates, self._per_host = kind.rates, kind.per_host
        self.launches = 0
        """Since the start, measured or not."""
        self.links: dict[object, float] = {}
        """Bytes a second, by the backend of a process group."""
        self.waits: Callable[[], int] = lambda: 0
        self._tally: Tally | None = None
        self._experts, self._sent = 1, 0

    @contextmanager
    def measuring(self) -> Iterator[Tally]:
        tally = self._tally = Tally(host_waits=-self.waits())
        yield tally
        tally.host_waits += self.waits()
        self._tally = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For what the plan does in an absent rank's place."""
        tally, self._tally, waits = self._tally, None, self.waits()
        yield
        if tally:
            tally.host_waits -= self.waits() - waits
        self._tally = tally

    def launch(self, work_of: Callable[[], Work]) -> None:
        self.launches += 1
        if tally := self._tally:
            work, rates = work_of(), self.rates
            computing = work.arithmetic / (rates.int8 if work.in_int8 else rates.floats)
            tally.launches += 1
            tally.memory_bytes += work.memory_bytes
            tally.arithmetic += work.arithmetic
            tally.seconds += max(computing, work.memory_bytes / rates.memory)
            tally.seconds += rates.product_delay if work.arithmetic else rates.launch_delay

    def exchange(self, size: float, link: float) -> None:
        if tally := self._tally:
            tally.exchanges += 1
            tally.exchanged_bytes += size
            tally.seconds += self.rates.exchange_delay + size / link

    def link_among(self, ranks: Sequence[int]) -> float:
        hosts = {rank // (self._per_host or rank + 1) for rank in ranks}
        return self.rates.link if len(hosts) == 1 else self.rates.link_between_hosts

    # Which experts a token chooses is unknown, so each is taken to be as likely as any other.

    def note_routing(self, experts: int) -> None:
        self._experts, self._sent = experts, 0

    def note_sending(self, rows: int) -> None:
        """This rank sends so many rows to their experts, and so gets as many."""
        self._sent = self._sent or rows

    def grouped(self, rows: int, matrices: int) -> tuple[float, float]:
        """How many of a grouped product's `rows` are live, and how many `matrices` they reach."""
        live = self._sent or rows * min(1, matrices / self._experts)
        return live, min(live, matrices * (1 - (1 - 1 / matrices) ** live))
