"""Counting what a step asks of a card, and how long that takes by a roofline."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs

from vllm_cairn.step import Batch
from vllm_cairn_planner._cards import Kind
from vllm_cairn_planner._least import Least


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
    least_bytes: float = 0
    state_bytes: float = 0
    host_seconds: float | None = None
    launched: Counter[tuple[str, str]] = attrs.Factory(Counter)
    """By operator and line, as is `moved`."""
    moved: Counter[tuple[str, str]] = attrs.Factory(Counter)


class Meter:
    """Nothing is taken to overlap: a step lasts as long as its launches and exchanges together."""

    def __init__(self, kind: Kind, least: Least, profiles: bool) -> None:
        self.least, self.profiles = least, profiles
        self.rates, self._per_host = kind.rates, kind.per_host
        self.launches = 0
        """Since the start, measured or not."""
        self.links: dict[object, float] = {}
        """Bytes a second, by the backend of a process group."""
        self.waits: Callable[[], int] = lambda: 0
        self.card_seconds: Callable[[], float] | None = None
        """The time that the card's stand-in has taken, if it can be told from the host's."""
        self._tally: Tally | None = None
        self._tokens, self._paused_seconds = 1, 0.0

    def host_clock(self) -> float:
        """It stands still while the card's stand-in works, and while the meter is `paused`."""
        emulating = self.card_seconds() if self.card_seconds else 0
        return time.perf_counter() - emulating - self._paused_seconds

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
        started = self.host_clock()
        yield
        self._paused_seconds += self.host_clock() - started
        if tally:
            tally.host_waits -= self.waits() - waits
        self._tally = tally

    def launch(self, work_of: Callable[[], Work], operator: str, line: str = "") -> None:
        self.launches += 1
        if tally := self._tally:
            work, rates = work_of(), self.rates
            computing = work.arithmetic / (rates.int8 if work.in_int8 else rates.floats)
            tally.launches += 1
            tally.memory_bytes += work.memory_bytes
            tally.arithmetic += work.arithmetic
            tally.seconds += max(computing, work.memory_bytes / rates.memory)
            tally.seconds += rates.product_delay if work.arithmetic else rates.launch_delay
            if self.profiles:
                tally.launched[operator, line] += 1
                tally.moved[operator, line] += round(work.memory_bytes)

    def exchange(self, size: float, link: float) -> None:
        if tally := self._tally:
            tally.exchanges += 1
            tally.exchanged_bytes += size
            tally.seconds += self.rates.exchange_delay + size / link

    def link_among(self, ranks: Sequence[int]) -> float:
        hosts = {rank // (self._per_host or rank + 1) for rank in ranks}
        return self.rates.link if len(hosts) == 1 else self.rates.link_between_hosts

    def note_step(self, view: Batch) -> None:
        self._tokens = view.size * self.least.sources
        if tally := self._tally:
            with self.paused():
                read, written = self.least.of(view)
            tally.least_bytes += read
            tally.state_bytes += written

    def grouped(self, rows: int, matrices: int) -> tuple[float, float]:
        """How many of a grouped product's `rows` are live, and how many `matrices` they reach."""
        live = min(rows, self.least.routing.rows(self._tokens))
        return live, min(live, matrices, self.least.routing.reached(self._tokens))
