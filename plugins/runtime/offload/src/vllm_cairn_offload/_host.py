"""vLLM's `OffloadingConnector`: each rank keeps its share in its own process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import psutil
from vllm.config import KVTransferConfig
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings
from vllm_cairn_offload.tiers import Shares, Tier, TierConnector, options_of

_Count = Annotated[int, msgspec.Meta(ge=1)]


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's own, with its defaults."""

    cpu_bytes_to_use: Annotated[float, msgspec.Meta(ge=1)]
    spec_name: Literal["CPUOffloadingSpec"] = "CPUOffloadingSpec"
    block_size: _Count | None = None
    blocks_per_chunk: _Count | None = None
    eviction_policy: str = "lru"
    cache_policy_module_path: str | None = None
    store_threshold: int = 0
    max_tracker_size: _Count = 64_000
    offload_prompt_only: bool = True
    self_describing_kv_events: bool = False


class OffloadingConnector(TierConnector):
    counted_as = "offload"

    @classmethod
    def review(cls, transfer: KVTransferConfig, settings: Settings) -> None:
        options_of(transfer, _Options)
        super().review(transfer, settings)

    def make_spec(self, config: OffloadingConfig, shares: Shares) -> CPUOffloadingSpec:
        options = options_of(self._kv_transfer_config, _Options)
        spec = _Spec(replace(config, extra_config=msgspec.structs.asdict(options)))
        if not spec.num_chunks:
            raise StartupError(
                f"The offloaded cache has {options.cpu_bytes_to_use:,.0f} bytes, but one chunk "
                f"needs {spec.kv_bytes_per_chunk:,}.",
                "Raise --kv-offloading-size, or cpu_bytes_to_use.",
            )
        return spec

    def open_tier(self, shares: Shares, rank: int) -> Tier:
        options = options_of(self._kv_transfer_config, _Options)
        parallel = self._vllm_config.parallel_config
        size = int(options.cpu_bytes_to_use) // len(shares.sizes)
        here = size * parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        if here > (total := psutil.virtual_memory().total):
            raise StartupError(
                f"The offloaded caches would take {here / 2**30:,.1f} GiB of this host, which has "
                f"{total / 2**30:,.1f} GiB.",
                "Lower --kv-offloading-size, or cpu_bytes_to_use. Each engine takes that much.",
            )
        return _Pool(size // shares.widest, shares.widest)

    def place(self, chunk: Any, block: int) -> int:
        return int(chunk) * self.scheduler.config.blocks_per_chunk + block


class _Spec(CPUOffloadingSpec):
    def _uses_shared_region(self) -> bool:
        return False


class _Pool(Tier):
    patience = float("inf")  # It can wait only for the device.

    def __init__(self, count: int, width: int) -> None:
        self._rows = np.empty((count, width), np.uint8)  # The system backs it as it fills.

    def save(self, places: Sequence[int], rows: np.ndarray) -> None:
        self._rows[places, : rows.shape[1]] = rows

    def load(self, places: Sequence[int], size: int) -> np.ndarray:
        rows: np.ndarray = self._rows[places, :size]
        return rows
