"""Moving blocks between the caches and a tier, beside the steps.

Only the steps' thread gives the device work, so that is ordered with the model's, and a job can be
given up at any time. Only the other two threads wait, for the device or for the tier.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np

from vllm_cairn.services import Worker
from vllm_cairn_offload._jobs import Job, Orders
from vllm_cairn_offload._rows import Rows

_log = logging.getLogger("vllm.cairn.offload")

PIECE_BYTES = 32 << 20
SAVING_BYTES = 512 << 20  # On the device, until the tier has taken them.
LOADING_BYTES = 128 << 20  # The most that one step uploads.


class Tier(ABC):
    """Where one rank keeps blocks. One thread saves while another loads. Either may raise."""

    patience: float = 10
    """The seconds without success after which all waiting jobs of a direction are given up."""

    @abstractmethod
    def save(self, places: Sequence[Any], rows: np.ndarray) -> None:
        """`rows` is uint8 [places, bytes]. The places are from `TierConnector.place`."""

    @abstractmethod
    def load(self, places: Sequence[Any], size: int) -> np.ndarray:
        """Return a copy of the rows that were saved there, each of `size` bytes."""

    def close(self) -> None:  # noqa: B027
        """Called when neither thread is left."""


@attrs.frozen
class _Piece:
    rows: Rows
    blocks: list[int]
    places: list[Any]

    @property
    def size(self) -> int:
        return self.rows.size * len(self.blocks)


@attrs.define(eq=False)
class Run:
    job: Job
    waiting: deque[_Piece]
    under_way: int = 0
    blocks: int = 0
    """How many it has moved, and below, their bytes."""
    size: int = 0
    failed: bool = False
    began: float = attrs.Factory(time.monotonic)


class Copier:
    def __init__(self, worker: Worker, groups: Mapping[int, Rows], tier: Tier) -> None:
        self._ledger, self._groups, self._tier = worker.ledger, groups, tier
        self._saves = _Lane("Saving", SAVING_BYTES, tier.patience, worker)
        self._loads = _Lane("Loading", LOADING_BYTES, tier.patience, worker)

    def begin(self, orders: Orders) -> None:
        """Call it before the step changes any block. A draft has then filled the last one's too."""
        saves, loads = self._saves, self._loads
        saves.runs += (self._run(job) for job in orders.saves if job.number in orders.due)
        for run in saves.runs:
            request = self._ledger.get(run.job.request)
            run.failed |= run.job.request in orders.failed or bool(request and request.has_failed)
        saves.feed(self._start_saving, orders.due)
        for run in saves.runs:  # Without room it is dropped, as the step would have to wait.
            run.failed |= run.job.number in orders.due and bool(run.waiting)
        for run in loads.runs:
            run.failed |= run.job.number in orders.due
        saves.runs += (self._run(job) for job in orders.saves if job.number not in orders.due)
        loads.runs += map(self._run, orders.loads)
        loads.feed(self._start_loading)

    def end(self) -> tuple[list[Run], list[Run]]:
        """Put what has arrived into the caches. Returns the saves and the loads that are over."""
        loaded = self._loads.collect(lambda piece, shares: piece.rows.write(piece.blocks, shares))
        self._loads.feed(self._start_loading)
        return self._saves.collect(lambda *_: None), loaded

    def close(self) -> None:
        for lane in self._saves, self._loads:
            lane.thread.shutdown(cancel_futures=True)
        self._tier.close()

    def _run(self, job: Job) -> Run:
        return Run(job, deque(self._pieces(job)))

    def _pieces(self, job: Job) -> Iterator[_Piece]:
        for blocks in (each for each in job.blocks if each.group in self._groups):
            rows = self._groups[blocks.group]
            step = max(1, PIECE_BYTES // rows.size)
            for at in range(0, len(blocks.numbers), step):
                yield _Piece(rows, blocks.numbers[at : at + step], blocks.places[at : at + step])

    def _start_saving(self, piece: _Piece) -> Callable[[], object]:
        wait = piece.rows.read(piece.blocks)
        return lambda: self._tier.save(piece.places, wait())

    def _start_loading(self, piece: _Piece) -> Callable[[], object]:
        return lambda: piece.rows.split(self._tier.load(piece.places, piece.rows.size))


class _Lane:
    """The jobs of one direction, whose pieces a thread works off in order."""

    def __init__(self, doing: str, room: int, patience: float, worker: Worker) -> None:
        self._doing, self._room, self._patience = doing, room, patience
        device = worker.device
        self.thread = ThreadPoolExecutor(1, doing, device.select, (device.torch_device,))
        self.runs: list[Run] = []
        self._queue: deque[tuple[Run, _Piece, Future[Any]]] = deque()
        self._deadline, self._complaint = 0.0, ""

    def feed(
        self, start: Callable[[_Piece], Callable[[], object]], first: Set[int] = frozenset()
    ) -> None:
        room = self._room - sum(piece.size for _, piece, _ in self._queue)
        if not self._queue:
            self._deadline = time.monotonic() + self._patience
        for run in sorted(self.runs, key=lambda run: run.job.number not in first):
            while run.waiting and not run.failed:
                if self._queue and run.waiting[0].size > room:
                    return
                piece = run.waiting.popleft()
                try:
                    self._queue.append((run, piece, self.thread.submit(start(piece))))
                except Exception as error:
                    self._fail(run, repr(error))
                else:
                    run.under_way, room = run.under_way + 1, room - piece.size

    def collect(self, finish: Callable[[_Piece, Any], None]) -> list[Run]:
        while self._queue and self._queue[0][2].done():
            run, piece, future = self._queue.popleft()
            run.under_way -= 1
            if run.failed:  # Its blocks may be another request's by now.
                continue
            try:
                finish(piece, future.result())
            except Exception as error:
                self._fail(run, repr(error))
            else:
                run.blocks, run.size = run.blocks + len(piece.blocks), run.size + piece.size
                self._deadline = time.monotonic() + self._patience
        if self._queue and time.monotonic() > self._deadline:
            for run in self.runs:
                self._fail(run, f"nothing has moved for {self._patience:g} s")
        self._queue = deque(e for e in self._queue if not (e[0].failed and e[2].cancel()))
        runs, self.runs, over = self.runs, [], list[Run]()
        for run in runs:
            (over if run.failed or not (run.waiting or run.under_way) else self.runs).append(run)
        return over

    def _fail(self, run: Run, why: str) -> None:
        run.failed = True
        if why != self._complaint:  # It may be so for every job.
            _log.warning("%s cached blocks failed: %s.", self._doing, why)
        self._complaint = why
