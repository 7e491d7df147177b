"""The device. Importing this module needs a working torch_npu, or a stand-in for it."""

import gc
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
import torch_npu

from vllm_cairn import StartupError
from vllm_cairn.caches import CacheLayout, CacheShape
from vllm_cairn.capture import GraphPool
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn_ascend import _hccl
from vllm_cairn_ascend._binding import bind_to_card
from vllm_cairn_ascend._blocks import BLOCK
from vllm_cairn_ascend._capture import AclGraphPool
from vllm_cairn_ascend._formats import editing
from vllm_cairn_ascend._options import AscendOptions
from vllm_cairn_ascend._parking import park
from vllm_cairn_ascend._profiler import start_profile
from vllm_cairn_ascend._transfers import Transfers

__all__ = ["AscendDevice"]

_DEFAULT_UTILIZATION = 0.9
_ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"
# The user's own choice, and the keys that torch_npu refuses beside it.
_AGAINST_EXPANDING = "expandable_segments", "max_split_size_mb", "garbage_collection_threshold"

_REGISTERED_ALIGNMENT = 2 << 20  # Of memory that other hosts read.


class AscendDevice(Device):
    torch_type = "npu"
    dispatch_key = "PrivateUse1"
    collectives = "hccl"
    fabric = "ascend"
    queues_work = True
    block_size = BLOCK
    # Few, because each graph takes streams, of which a card has about 2,000.
    graph_sizes = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
    graph_mode = "FULL_DECODE_ONLY"
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"
    ray_resource = "NPU"

    def __init__(self, settings: Settings, local_rank: int) -> None:
        super().__init__(settings, local_rank)
        self._open_card()
        torch_npu.npu.empty_cache()
        self._free_at_start = torch_npu.npu.mem_get_info()[0]
        self._transfers = Transfers(self.torch_device)
        _hccl.choose_buffer(settings)
        _hccl.keep_to_loopback(settings)
        if settings.options(AscendOptions).enable_cpu_binding:
            bind_to_card(local_rank)

    def _open_card(self) -> None:
        if self.local_rank >= (count := torch_npu.npu.device_count()):
            visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
            limit = "" if visible is None else f" with ASCEND_RT_VISIBLE_DEVICES={visible}"
            raise StartupError(
                f"A worker needs card {self.local_rank}, but CANN sees {count} cards{limit}.",
                "Check that `npu-smi info` lists the cards, and that this user may open them.",
            )
        self.torch_device = torch.device("npu", self.local_rank)
        try:
            self.select(self.torch_device)
        except RuntimeError as error:
            raise StartupError(
                f"Ascend card {self.local_rank} failed to start: {' '.join(str(error).split())}",
                "Check that the driver, CANN and torch_npu fit together, with `cairn doctor`.",
            ) from error

    @classmethod
    def prepare_process(cls) -> None:
        # CANN's runtime does not survive a fork.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        # Steps vary in size, and fixed segments would fragment. torch_npu takes only one variable.
        name = "PYTORCH_ALLOC_CONF" if "PYTORCH_ALLOC_CONF" in os.environ else _ALLOCATOR
        given = os.environ.get(name, "").strip(", ")
        if not any(key in given for key in _AGAINST_EXPANDING):
            os.environ[name] = f"{given},expandable_segments:True".removeprefix(",")

    def prepare_groups(self) -> None:
        _hccl.prepare_groups(self.settings)

    @classmethod
    def select(cls, device: torch.device) -> None:
        torch_npu.npu.set_device(device)

    def describe(self) -> str:
        name = torch_npu.npu.get_device_name(self.local_rank)
        return f"{name}; torch_npu {torch_npu.__version__}"

    def cache_budget(
        self, utilization: float | None, one_context: int, dummy_run: Callable[[], None]
    ) -> int:
        total = torch_npu.npu.mem_get_info()[1]
        allowed = int(total * (utilization or _DEFAULT_UTILIZATION))
        if allowed > self._free_at_start:
            raise StartupError(
                f"The engine may use {allowed / 2**30:.1f} GiB of the card, but only "
                f"{self._free_at_start / 2**30:.1f} GiB was free.",
                "Lower --gpu-memory-utilization, or end the other programs on the card.",
            )
        gc.collect()  # Replaced layers, such as a draft's own embedding, linger in cycles.
        torch_npu.npu.empty_cache()
        torch_npu.npu.reset_peak_memory_stats()
        dummy_run()
        self.synchronize()
        # Asked of the card, as torch's allocator sees neither HCCL's buffers nor the graphs' tasks.
        held = self._free_at_start - torch_npu.npu.mem_get_info()[0]
        passing = torch_npu.npu.max_memory_reserved() - torch_npu.npu.memory_reserved()
        return int(allowed - held - passing)

    def allocate(self, size: int) -> torch.Tensor:
        _hccl.hold_every_group()  # The plugins have made theirs, and no step runs without a cache.
        torch_npu.npu.empty_cache()
        if size > (free := torch_npu.npu.mem_get_info()[0]):
            raise StartupError(
                f"The engine needs {size / 2**30:.1f} GiB more, "
                f"but the card has only {free / 2**30:.1f} GiB free.",
                "Lower --kv-cache-memory-bytes or --gpu-memory-utilization.",
            )
        if self.settings.vllm_config.kv_transfer_config is None:
            return super().allocate(size)
        memory = super().allocate(size + _REGISTERED_ALIGNMENT)
        return memory[-memory.data_ptr() % _REGISTERED_ALIGNMENT :][:size]

    def park(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        return park(tensors)

    def editing(self, tensor: torch.Tensor) -> AbstractContextManager[torch.Tensor]:
        return editing(tensor)

    def trim(self) -> None:
        self.synchronize()
        torch_npu.npu.empty_cache()

    def cache_layout(self, shape: CacheShape, block_size: int) -> CacheLayout:
        return CacheLayout(block_size if block_size % BLOCK else BLOCK, separate_kv=True)

    def upload(self, values: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        return self._transfers.upload(values, into)

    def download(self, *tensors: torch.Tensor) -> Callable[[], list[np.ndarray]]:
        return self._transfers.download(tensors)

    def synchronize(self) -> None:
        torch_npu.npu.synchronize()

    def graph_pool(self) -> GraphPool:
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise StartupError(
                "torch_npu cannot capture graphs with TASK_QUEUE_ENABLE=2.",
                "Set it to 1, or start with --enforce-eager.",
            )
        return AclGraphPool(self.settings.options(AscendOptions).wait_before_graph_update)

    def start_profile(self, name: str) -> Callable[[], None]:
        return start_profile(self.settings.vllm_config.profiler_config, name)
