"""Driving a connector through each step.

All layers are loaded before the forward pass and saved after it, so graphs need know nothing.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import (
    KVConnectorBaseType,
    ensure_kv_transfer_initialized,
    ensure_kv_transfer_shutdown,
    get_kv_transfer_group,
)
from vllm.distributed.kv_transfer.kv_connector.utils import copy_kv_blocks
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.forward_context import create_forward_context
from vllm.v1.outputs import KVConnectorOutput

from vllm_cairn import StartupError
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.model import Model
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_kv_transfer._background import LOADS_IN_DOUBT, BackgroundLoads
from vllm_cairn_kv_transfer._choice import connectors_of, takes_layers
from vllm_cairn_kv_transfer._layers import config_with, views_of
from vllm_cairn_kv_transfer.connectors import Caches

_log = logging.getLogger("vllm.cairn.kv_transfer")


class Transfers(Service):
    order = 1000  # Recomputing runs the model, for which the others must be ready.

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._config: Any = worker.device.settings.vllm_config
        self._invalid: set[int] = set()
        self._finished: set[str] = set()
        self._background = BackgroundLoads()
        self._complaint = ""
        self._recomputed = 0
        self._views = Caches({}, worker)
        self._reloads: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
        # The scheduler takes blocks that were never loaded for good until it hears of the failure.
        self._unloaded: deque[set[int]] = deque(maxlen=self._config.max_concurrent_batches + 1)

    def calls(self) -> dict[str, Callable[..., Any]]:
        return {"get_kv_connector_handshake_metadata": self._handshake}

    def attach(self, model: Model) -> None:
        """A reload that fails brings the earlier model back."""
        count = self._views.reloads + bool(self._reloads)
        self._views.reloads = self._reloads.setdefault(model, count)

    def start(self) -> None:
        worker = self._worker
        foreign = [each for each in connectors_of(worker.device.settings) if takes_layers(each[1])]
        self._views = Caches(views_of(worker) if foreign else {}, worker)
        for transfer, kind in foreign:
            registers = kind.register_kv_caches is not KVConnectorBaseType.register_kv_caches
            built_in = not transfer.kv_connector_module_path
            if registers and built_in and len(self._views) > len(worker.pages()):
                raise StartupError(
                    f"{kind.__name__} takes one region of memory for each layer, but these "
                    "have several, as on a device that keeps keys and values apart.",
                    "Name MooncakeConnectorV1, or a connector that saves and loads layer by layer.",
                )
        config = config_with(worker, self._views)
        self._context = create_forward_context(dict.fromkeys(self._views), config)
        ensure_kv_transfer_shutdown()  # A start that failed in this process has left its own.
        ensure_kv_transfer_initialized(config, worker.cache_plan)
        connector = self._connector = get_kv_transfer_group()
        connector.register_kv_caches(self._views)
        connector.set_host_xfer_buffer_ops(copy_kv_blocks)

    def rehearse_largest(self) -> object:
        device = self._worker.device
        size = sum(getattr(kind, "spare_bytes", 0) for _, kind in connectors_of(device.settings))
        return torch.empty(size, dtype=torch.uint8, device=device.torch_device)

    def preserve(self, schedule: Schedule) -> None:
        assert schedule.transfers is not None
        with self._surviving("Handling a preemption"):
            self._connector.handle_preemptions(schedule.transfers.metadata)

    def begin(self, schedule: Schedule) -> None:
        assert schedule.transfers is not None
        self._background.follow(schedule.transfers.loading)
        with self._surviving("Preparing a step's transfers", starts_loads=True):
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
            with self._surviving("Loading a cache", starts_loads=True):
                connector.start_load_kv(self._context)
        with self._surviving("Saving a cache"):  # The other server then finds it missing.
            for name, view in self._views.items() if self._can_save(schedule) else ():
                connector.save_kv_layer(name, view, None)  # type: ignore[arg-type]
        for finish in connector.finish_forward, connector.wait_for_save:
            with self._surviving("Finishing a step's transfers"):
                finish()
        results, report = KVConnectorTransferResults(), KVConnectorOutput()
        self._finished = self._finished | orders.finished
        with self._surviving("Asking for finished transfers", starts_loads=False):
            results, self._finished = connector.get_transfer_results(self._finished), set()
            self._invalid |= connector.get_block_ids_with_load_errors()
        with self._surviving("Reporting on transfers"):
            report.kv_connector_stats = connector.get_kv_connector_stats()
            report.kv_cache_events = connector.get_kv_connector_kv_cache_events()
            report.kv_connector_worker_meta = connector.build_connector_worker_meta()
        self._background.complete(results)
        report.finished_sending = results.finished_sending or None
        report.finished_recving = results.finished_recving or None
        report.failed_recving = results.failed_recving
        report.invalid_block_ids, self._invalid = self._invalid, set()
        connector.clear_connector_metadata()
        return report

    def statistics(self) -> dict[str, int]:
        return {"recomputed_tokens": self._recomputed, **self._views.counters}

    def close(self) -> None:
        ensure_kv_transfer_shutdown()

    def _handshake(self) -> dict[tuple[int, int], Any] | None:
        place = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        metadata = self._connector.get_handshake_metadata()
        return None if metadata is None else {place: metadata}

    def _can_save(self, schedule: Schedule) -> bool:
        """ExampleConnector would store a prompt's first chunk as if it were all of it."""
        if self._config.kv_transfer_config.kv_connector == "ExampleConnector":
            ends = ((each.computed + schedule.counts[each.id], each) for each in schedule.arrivals)
            if any(end < arrival.prompt_length for end, arrival in ends):
                return False
        return bool(schedule.counts)

    @contextmanager
    def _surviving(self, what: str, starts_loads: bool | None = None) -> Iterator[None]:
        """`starts_loads` is None if an exception cannot lose a load in the background."""
        try:
            yield
        except Exception as error:
            if (complaint := f"{what} failed: {error!r}") != self._complaint:  # It may every step.
                _log.warning("%s", complaint, exc_info=_log.isEnabledFor(logging.DEBUG))
            self._complaint = complaint
            if starts_loads is not None:
                self._background.doubt(only_new=starts_loads)
                self._invalid.add(LOADS_IN_DOUBT)

    def _load_first(self, schedule: Schedule) -> None:
        """Load what this step reads, and make up for any of it that is lost."""
        connector, lost = self._connector, None
        with self._surviving("Loading a cache", starts_loads=True):
            connector.start_load_kv(self._context)
            for name in self._views:
                connector.wait_for_layer_load(name)
            lost = connector.get_block_ids_with_load_errors()
        reports = from_every_rank(lost)
        broke = None in reports  # There is then no telling whose load it was.
        invalid: set[int] = set().union(*filter(None, reports))
        self._invalid |= invalid
        fails = not broke and self._config.kv_transfer_config.kv_load_failure_policy == "fail"
        for request in (self._worker.ledger[arrival.id] for arrival in schedule.arrivals):
            blocks = self._computed_blocks(request)
            if blocks and (broke or blocks & invalid):
                self._invalid -= blocks
                (self._fail if fails else self._recompute)(request)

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
