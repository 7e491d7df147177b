"""A decoder's rank: each load is a thread that follows the prefiller, beside the steps."""

import logging
import threading
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Set

import attrs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from vllm_cairn_kv_transfer.connectors import Caches
from vllm_cairn_kv_transfer.handover import _routes
from vllm_cairn_kv_transfer.handover._messages import Ask, Describe, Load, Orders, Rank, Status
from vllm_cairn_kv_transfer.handover._mover import Move, Mover
from vllm_cairn_kv_transfer.handover._transport import TransferError
from vllm_cairn_kv_transfer.handover._wire import Line

_log = logging.getLogger("vllm.cairn.kv_transfer")

_PREFILLERS_REMEMBERED = 256


@attrs.define
class _Prefiller:
    pairings: list[_routes.Pairing]
    turn: threading.Lock = attrs.Factory(threading.Lock)
    """One load reads from it at a time, so one that hangs ties up a single endpoint."""
    failures: int = 0


class Loads:
    def __init__(
        self,
        me: Rank,
        layers: Set[str],
        mover: Mover,
        patience: float,
        caches: Caches,
        enter_thread: Callable[[], None],
    ) -> None:
        """`layers` are those of all this engine's ranks."""
        self._me, self._layers, self._mover, self._patience = me, layers, mover, patience
        self._caches, self._enter_thread = caches, enter_thread
        names = "loaded_bytes", "rearranged_bytes", "early_bytes", "load_microseconds"
        caches.counters.update(dict.fromkeys([*names, "loads", "failed_loads"], 0))
        self._prefillers: dict[str, _Prefiller] = {}
        self._wanted: set[str] = set()
        self._ended: dict[str, Counter[str]] = {}

    def begin(self, orders: Orders) -> None:
        # The blocks may still be being zeroed, or written by a step of their last owner.
        fence = self._mover.fence() if orders.loads else None
        self._wanted |= orders.loads.keys()
        self._wanted -= orders.abandoned
        for arguments in orders.loads.items():
            threading.Thread(target=self._run, args=(*arguments, fence), daemon=True).start()

    def report(self, results: KVConnectorTransferResults) -> None:
        self._mover.rearrange()
        for name in list(self._ended):
            self._caches.counters.update(counted := self._ended.pop(name))
            self._wanted.discard(name)
            results.finished_recving.add(name)
            results.failed_recving |= {name} if counted["failed_loads"] else set()

    def _run(self, name: str, load: Load, fence: Callable[[], object]) -> None:
        counted = Counter(loads=1)
        try:
            self._enter_thread()
            fence()
            began = time.perf_counter()
            with Line(load.handle.address, self._patience) as line:
                self._follow(name, load, line, counted)
            counted["load_microseconds"] = int(1e6 * (time.perf_counter() - began))
        except Exception as error:
            counted["failed_loads"] = 1
            is_bug = not isinstance(error, TransferError)
            _log.warning("The cache of %s was not loaded: %s", name, error, exc_info=is_bug)
        self._ended[name] = counted

    def _follow(self, name: str, load: Load, line: Line, counted: Counter[str]) -> None:
        """It ends on an answer that came after its last read, and so vouches for all of them."""
        ticket, prefiller = load.handle.remote_request_id, self._prefiller(load, line)
        attempt, seen, changed = 0, -1, time.monotonic()
        held: dict[tuple[str, int], int] = {}
        while name in self._wanted:
            status = line.ask(Ask(ticket, seen), Status)
            if status.version != seen:
                changed = time.monotonic()
            elif time.monotonic() > changed + self._patience:
                raise TransferError(f"Its prefill has stood still for {self._patience:g} s.")
            if status.is_complete and status.reloads != self._caches.reloads:
                raise TransferError(
                    f"The prefiller has reloaded its weights {status.reloads} times, and the "
                    f"decoder {self._caches.reloads} times. Reload both, or restart both."
                )
            if status.attempt != attempt:
                attempt, held = status.attempt, {}
            moves = list(self._moves(load, prefiller, status, held))
            if status.is_complete and not moves:
                return
            seen, failures = -1 if moves else status.version, prefiller.failures
            with prefiller.turn:
                if prefiller.failures != failures:
                    raise TransferError("Another read from its prefiller has just failed.")
                try:
                    moved = self._mover.move(moves)
                except TransferError:
                    prefiller.failures += 1
                    raise
            counted.update(moved, early_bytes=0 if status.is_complete else moved["loaded_bytes"])

    def _prefiller(self, load: Load, line: Line) -> _Prefiller:
        key = f"{load.handle.address} {load.handle.remote_engine_id}"
        if (known := self._prefillers.get(key)) is None:
            ranks = line.ask(Describe(load.handle.remote_request_id), list[Rank])
            extra = {name for rank in ranks for name in rank.planes} - self._layers
            if extra := {name for name in extra if not name.startswith("draft.")}:
                raise TransferError(
                    f"Only the prefiller has a cache named {min(extra)}. "
                    "Start both sides with the same model and --tensor-parallel-size."
                )
            if len(self._prefillers) > _PREFILLERS_REMEMBERED:
                self._prefillers.clear()
            known = self._prefillers.setdefault(key, _Prefiller(_routes.pairings(self._me, ranks)))
        return known

    def _moves(
        self, load: Load, prefiller: _Prefiller, status: Status, held: dict[tuple[str, int], int]
    ) -> Iterator[Move]:
        """Those that bring each plane from what is `held` of it, which it updates, to `status`."""
        stop, tables = load.handle.remote_num_tokens, (load.tables, status.tables)
        spread = (zlib.crc32(load.handle.remote_request_id.encode()) % 1024 + 0.5) / 1024
        for pairing in prefiller.pairings:
            spans: dict[range, list[tuple[str, int]]] = defaultdict(list)
            for plane in pairing.names:
                written = stop if status.is_complete else min(stop, status.written.get(plane[0], 0))
                if written < stop:  # Blocks move whole, and what is forgotten only at the end.
                    written -= written % _routes.tokens_per_block(pairing.own)
                    written *= not pairing.theirs.forgets
                if span := range(held.get(plane, load.start), written):
                    spans[span].append(plane)
                    held[plane] = written
            for span, names in spans.items():
                route = _routes.route(pairing, self._me, tables, span)
                yield Move(pairing, names, route, list(_routes.sources(pairing, self._me, spread)))
