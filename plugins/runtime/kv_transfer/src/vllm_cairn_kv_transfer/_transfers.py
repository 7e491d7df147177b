"""Driving a connector through each step.

All layers are loaded before the forward pass and saved after it, so graphs need know nothing.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import (
    KVConnectorBaseType,
    ensure_kv_transfer_initialized,
    ensure_kv_transfer_shutdown,
    get_kv_transfer_group,
)
from vllm.distributed.kv_transfer.kv_connector.utils import copy_kv_blocks
from vllm.forward_context import create_forward_context
from vllm.v1.outputs import KVConnectorOutput

from vllm_cairn import StartupError
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_kv_transfer._layers import config_with, views_of

_log = logging.getLogger("vllm.cairn.kv_transfer")


class Transfers(Service):
    order = 1000  # Recomputing runs the model, for which the others must be ready.

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._config: Any = worker.device.settings.vllm_config
        self._invalid: set[int] = set()
        self._recomputed = 0
        # The scheduler takes blocks that were never loaded for good until it hears of the failure.
        self._unloaded: deque[set[int]] = deque(maxlen=self._config.max_concurrent_batches + 1)

    def calls(self) -> dict[str, Callable[..., Any]]:
        return {"get_kv_connector_handshake_metadata": self._handshake}

    def start(self) -> None:
        worker = self._worker
        self._views = views_of(worker)
        config = config_with(worker, self._views)
        self._context = create_forward_context(dict.fromkeys(self._views), config)
        ensure_kv_transfer_initialized(config, worker.cache_plan)
        connector = self._connector = get_kv_transfer_group()
        registers = type(connector).register_kv_caches is not KVConnectorBaseType.register_kv_caches
        built_in = not self._config.kv_transfer_config.kv_connector_module_path
        if registers and built_in and len(self._views) > len(worker.pages()):
            raise StartupError(
                f"{type(connector).__name__} takes one region of memory for each layer, but this "
                "device keeps keys and values apart.",
                "Use a connector that saves and loads layer by layer.",
            )
        connector.register_kv_caches(self._views)
        connector.set_host_xfer_buffer_ops(copy_kv_blocks)

    def begin(self, schedule: Schedule) -> None:
        assert schedule.transfers is not None
        self._connector.handle_preemptions(schedule.transfers.metadata)
        self._connector.bind_connector_metadata(schedule.transfers.metadata)
        self._unloaded.append(set())
        if unloaded := set().union(*self._unloaded):
            for request in (self._worker.ledger[arrival.id] for arrival in schedule.arrivals):
                if self._computed_blocks(request) & unloaded:
                    self._fail(request)
        if schedule.transfers.loads_first:
            self._load_first(schedule)

    def end(self, schedule: Schedule) -> KVConnectorOutput:
        connector, orders = self._connector, schedule.transfers
        assert orders is not None
        if not orders.loads_first:  # These are for later steps, and should not hold this one up.
            connector.start_load_kv(self._context)
        if schedule.counts:
            self._save()
        connector.finish_forward()
        connector.wait_for_save()
        results = connector.get_transfer_results(orders.finished)
        invalid, self._invalid = self._invalid | connector.get_block_ids_with_load_errors(), set()
        report = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=invalid,
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_cache_events=connector.get_kv_connector_kv_cache_events(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return report

    def statistics(self) -> dict[str, int]:
        return {"recomputed_tokens": self._recomputed}

    def close(self) -> None:
        ensure_kv_transfer_shutdown()

    def _handshake(self) -> dict[tuple[int, int], Any] | None:
        place = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        metadata = self._connector.get_handshake_metadata()
        return None if metadata is None else {place: metadata}

    def _save(self) -> None:
        try:
            for name, view in self._views.items():
                self._connector.save_kv_layer(name, view, None)  # type: ignore[arg-type]
        except Exception:  # The other server finds it missing, and this one's answers are right.
            _log.exception("Saving a cache failed.")

    def _load_first(self, schedule: Schedule) -> None:
        """Load what this step reads, and make up for any of it that is lost."""
        connector, broke = self._connector, False
        try:
            connector.start_load_kv(self._context)
            for name in self._views:
                connector.wait_for_layer_load(name)
        except Exception as error:
            _log.warning("Loading a cache failed: %r", error)
            broke = True
        reports = from_every_rank((broke, connector.get_block_ids_with_load_errors()))
        broke = any(each for each, _ in reports)  # There is then no telling whose load it was.
        invalid = self._invalid = set().union(*(blocks for _, blocks in reports))
        if not broke and self._config.kv_transfer_config.kv_load_failure_policy == "fail":
            return  # The scheduler ends those that needed the blocks.
        for request in (self._worker.ledger[arrival.id] for arrival in schedule.arrivals):
            blocks = self._computed_blocks(request)
            if blocks and (broke or blocks & invalid):
                self._invalid = self._invalid - blocks
                self._recompute(request)

    def _computed_blocks(self, request: Request) -> set[int]:
        count = -(-request.computed // self._config.cache_config.block_size)
        return {int(block) for group in request.blocks for block in group[:count]}

    def _fail(self, request: Request) -> None:
        self._unloaded[-1] |= self._computed_blocks(request) - {0}
        self._worker.ledger.fail(request, "Its cache could not be loaded. Send it again.")

    def _recompute(self, request: Request) -> None:
        """Here and now, because the scheduler may have planned further steps on these blocks."""
        if (
            self._config.parallel_config.data_parallel_size > 1  # The engines must keep in step.
            or request.attached.media  # They may never have been encoded.
            or 0 in self._computed_blocks(request)  # A window has left no room for early tokens.
        ):
            self._fail(request)
            return
        most = self._worker.device.settings.max_tokens
        for start in range(0, request.computed, most):
            row = Row(Kind.PREFILL, request, start, min(most, request.computed - start))
            self._worker.parts.target.run(Batch((row,)))
        self._recomputed += request.computed
