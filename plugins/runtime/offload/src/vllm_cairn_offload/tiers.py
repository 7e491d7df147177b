"""The base of connectors that keep a prefix cache somewhere beyond the device.

vLLM's offloading scheduler decides what to save and to load. A subclass says where it goes.
"""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import attrs
import msgspec
import torch.distributed as dist
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.base import OffloadingSpec
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.request import Request, RequestStatus

from vllm_cairn import StartupError
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.planes import Plane
from vllm_cairn.settings import Settings
from vllm_cairn_kv_transfer.connectors import Caches, PlaneConnector
from vllm_cairn_offload._copier import PIECE_BYTES, SAVING_BYTES, Copier, Tier
from vllm_cairn_offload._jobs import Job, Orders, paired
from vllm_cairn_offload._rows import Rows

__all__ = ["PIECE_BYTES", "Shares", "Tier", "TierConnector", "options_of"]

_Options = TypeVar("_Options")


def options_of(transfer: KVTransferConfig, declared: type[_Options]) -> _Options:
    """Read `kv_connector_extra_config` into a msgspec `Struct`, or refuse it."""
    try:
        return msgspec.convert(transfer.kv_connector_extra_config, declared, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(field.name for field in msgspec.structs.fields(declared))  # type: ignore[arg-type]
        raise StartupError(
            f"{transfer.kv_connector} cannot use its kv_connector_extra_config: {error}.",
            f"It takes {known}.",
        ) from error


@attrs.frozen
class Shares(base.KVConnectorHandshakeMetadata):
    """What each rank of an engine holds of a block."""

    sizes: list[dict[int, int]]
    """Its bytes in each group of which it has a layer."""
    layouts: list[str]
    """Two ranks with the same text arrange those bytes alike."""

    @property
    def widest(self) -> int:
        return max(size for sizes in self.sizes for size in sizes.values())


class TierConnector(PlaneConnector, OffloadingConnector):
    counted_as: ClassVar[str]
    """What the names of its counters begin with."""

    spare_bytes = SAVING_BYTES + PIECE_BYTES

    def __init__(self, vllm_config: Any, role: base.KVConnectorRole, kv_cache_config: Any) -> None:
        # vLLM's class would size its tier before the workers have said what a block holds.
        base.KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        self.connector_scheduler = self.connector_worker = None
        self.loading: set[str] = set()
        """The requests whose latest load is this connector's."""
        self._failed: set[str] = set()
        self._copier: Copier | None = None
        self._report = OffloadingWorkerMetadata()

    @abstractmethod
    def open_tier(self, shares: Shares, rank: int) -> Tier:
        """Called on each rank."""

    @abstractmethod
    def make_spec(self, config: OffloadingConfig, shares: Shares) -> OffloadingSpec:
        """Called in the scheduler. Its manager's `LoadStoreSpec`s name chunks in `chunk_ids`."""

    @abstractmethod
    def place(self, chunk: Any, block: int) -> Any:
        """What the scheduler tells a `Tier` for that block of a chunk."""

    @classmethod
    def review(cls, transfer: KVTransferConfig, settings: Settings) -> None:
        config: Any = settings.vllm_config
        # A state is kept only at the edges of that cache's blocks, and media are named for it.
        rests_on_it = settings.is_recurrent or config.model_config.is_multimodal_model
        if rests_on_it and not config.cache_config.enable_prefix_caching:
            raise StartupError(
                f"With this model, {transfer.kv_connector} needs the device's own prefix cache.",
                "Start with --enable-prefix-caching.",
            )
        siblings = config.kv_transfer_config.get_from_extra_config("connectors", [])
        kinds = (KVConnectorFactory.get_connector_class(KVTransferConfig(**s)) for s in siblings)
        if sum(issubclass(kind, TierConnector) for kind in kinds) > 1:
            raise StartupError(
                "The MultiConnector has two prefix caches, whose metrics would have one name.",
                "Keep one of them.",
            )

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Any]) -> None:
        shares, config, plan = (
            next(iter(metadata.values())),
            self._vllm_config,
            self._kv_cache_config,
        )
        try:
            given = build_offloading_config(config, plan)
            spec = self.make_spec(replace(given, worker_kv_bytes_per_block=shares.widest), shares)
            self.connector_scheduler = OffloadingConnectorScheduler(spec, config, plan)
        except (AssertionError, ImportError, ValueError) as error:
            raise StartupError(
                f"vLLM's offloading does not take these settings: {str(error).rstrip('.')}.",
                "Change them, or start without the connector.",
            ) from error
        assert self._kv_cache_manager is not None
        self.bind_kv_cache_manager(self._kv_cache_manager)

    def on_new_request(self, request: Request) -> None:
        if request.request_id not in (states := self.scheduler._req_status):
            super().on_new_request(request)
        if request.resumable and self._kv_cache_config.has_mamba_layers:
            # Such a session loses its blocks after a turn, of which no connector is told.
            states[request.request_id].max_offload_tokens = 0

    def update_state_after_alloc(self, request: Request, blocks: Any, count: int) -> None:
        (self.loading.add if count else self.loading.discard)(request.request_id)
        super().update_state_after_alloc(request, blocks, count)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        given: Any = super().build_connector_meta(scheduler_output)
        config, failed, self._failed = self.scheduler.config, self._failed, set()

        def job(number: int, request: str, device: Any, tier: Any) -> Job:
            return Job(number, request, list(paired(device, tier, config, self.place)))

        return Orders(
            [job(n, e.req_id, e.src_spec, e.dst_spec) for n, e in given.store_jobs.items()],
            [job(n, e.req_id, e.dst_spec, e.src_spec) for n, e in given.load_jobs.items()],
            given.jobs_to_flush or set(),
            failed,
        )

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> Any:
        self.loading.discard(request.request_id)
        state = self.scheduler._req_status.get(request.request_id)
        if state and request.status == RequestStatus.FINISHED_ERROR:
            state.max_offload_tokens = 0
            self._failed.add(request.request_id)
        return OffloadingConnector.request_finished_all_groups(self, request, block_ids)

    # The worker's side.

    def attach(self, caches: Caches) -> None:
        self.worker, self._counters = caches.worker, caches.counters
        planes = [(name, plane) for name, own in sorted(caches.planes().items()) for plane in own]
        groups = {
            group: Rows(self.worker, [plane for _, plane in planes if plane.group == group])
            for group in {plane.group for _, plane in planes}
        }
        own = dist.get_rank(), {group: rows.size for group, rows in groups.items()}, _layout(planes)
        ranks, sizes, layouts = map(list, zip(*from_every_rank(own), strict=True))
        self._shares = Shares(sizes, layouts)
        tier = self.open_tier(self._shares, ranks.index(dist.get_rank()))
        self._copier = Copier(self.worker, groups, tier)

    def get_handshake_metadata(self) -> Shares:
        return self._shares

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        assert self._copier is not None
        self._copier.begin(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **options: Any) -> None:
        """`handle_preemptions` has taken the step's orders."""

    def wait_for_save(self) -> None:
        """They start with the next step, and nothing waits for them."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        assert self._copier is not None
        (saves, loads), totals = self._copier.end(), self._report.transfer_stats
        for verb, runs, total in ("save", saves, totals.store), ("load", loads, totals.load):
            for run in runs:
                self._report.mark_completed(run.job.number, success=not run.failed)
                self._counters[f"{self.counted_as}_{verb}s_failed"] += run.failed
                if not run.failed:
                    self._counters[f"{self.counted_as}_{verb}_blocks"] += run.blocks
                    total.record(run.size, time.monotonic() - run.began)
        return base.KVConnectorTransferResults(
            finished_recving={run.job.request for run in loads},
            failed_recving={run.job.request for run in loads if run.failed},
        )

    def build_connector_worker_meta(self) -> OffloadingWorkerMetadata | None:
        if not self._report.completed_jobs:
            return None
        report, self._report = self._report, OffloadingWorkerMetadata()
        return report

    def shutdown(self) -> None:
        if self._copier is not None:
            self._copier.close()
        super().shutdown()


def _layout(planes: Sequence[tuple[str, Plane]]) -> str:
    lines = []
    for name, plane in planes:
        data, sizes = plane.data, plane.data.shape[1:]
        strides = [
            stride for stride, size in zip(data.stride(), data.shape, strict=True) if size > 1
        ]
        lines.append(f"{name} {plane.group} {plane.tokens} {data.dtype} {tuple(sizes)} {strides}")
    return "\n".join(lines)
