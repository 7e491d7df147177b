"""The device."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from vllm_cairn import StartupError
from vllm_cairn.caches import CacheLayout, CacheShape
from vllm_cairn.capture import GraphPool
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn_cpu import _host, _memory, _openmp
from vllm_cairn_cpu._kernels import attention
from vllm_cairn_cpu._native import Library, intact, library_path
from vllm_cairn_cpu._options import CpuOptions

_DEFAULT_CACHE_LIMIT = 4 << 30


class CpuDevice(Device):
    torch_type = "cpu"
    dispatch_key = "CPU"
    collectives = "gloo"
    works_aside = True
    block_size = 32
    prompt_chunk = 512  # The products are as fast as they get with this many tokens.
    # Padding costs arithmetic here, so the sizes are close. Beyond them Python's share is small.
    graph_sizes = (
        *range(1, 8),
        *(n << doubled for doubled in range(1, 5) for n in range(4, 8)),
        128,
    )
    fast_quantizations = "w4a8", "w8a8"
    torch_device = torch.device("cpu")

    def __init__(self, settings: Settings, local_rank: int) -> None:
        super().__init__(settings, local_rank)
        options, runnable = settings.options(CpuOptions), _host.instruction_sets()
        self._instruction_set = options.cpu_isa or runnable[0]
        if self._instruction_set not in runnable:
            raise StartupError(
                f"cpu_isa is '{options.cpu_isa}', which this processor cannot run.",
                f"Remove it from --additional-config, or choose from: {', '.join(runnable)}.",
            )
        parallel = settings.vllm_config.parallel_config
        self._ranks: int = parallel.local_world_size * options.cpu_engines
        self._threads = options.cpu_threads or max(1, _host.cores() // self._ranks)
        _openmp.stop_spinning(os.getpid())  # First: OpenMP counts the cores that it began with.
        # Engines that were started apart do not know their places.
        placed = options.cpu_engines == 1 or parallel.assigned_physical_gpu_ids is not None
        if placed and local_rank < self._ranks > 1:
            _host.keep_to_share(local_rank, self._ranks, self._threads)
        torch.set_num_threads(self._threads)
        try:
            self.library = Library(intact(library_path(self._instruction_set)), self._threads)
        except OSError as error:
            raise StartupError(
                f"The CPU kernels failed to load: {error}.", "Reinstall vllm-cairn-cpu."
            ) from error

    @classmethod
    def prepare_process(cls) -> None:
        # `vllm serve` would spawn its engine, for an accelerator's sake, and import all over again.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        _openmp.survive_forks()

    def describe(self) -> str:
        return f"{self._instruction_set}, {self._threads} thread{'s' * (self._threads > 1)}"

    def cache_budget(
        self, utilization: float | None, one_context: int, dummy_run: Callable[[], None]
    ) -> int:
        if utilization is None:
            # The machine has other work, and a processor serves few requests at once anyway.
            available = _host.available_memory() // self._ranks
            modest = min(_DEFAULT_CACHE_LIMIT // self._ranks, available // 4)
            return max(modest, min(one_context, available * 3 // 4))
        dummy_run()
        return int(utilization * _host.total_memory()) // self._ranks - _host.peak_memory()

    def allocate(self, size: int) -> torch.Tensor:
        # The pages are taken later, when running out would kill the engine in mid-service.
        if size > (available := _host.available_memory()):
            raise StartupError(
                f"The engine needs {size / 2**30:.1f} GiB more, "
                f"but only {available / 2**30:.1f} GiB of memory is available.",
                "Lower --gpu-memory-utilization or --kv-cache-memory-bytes, or free some memory.",
            )
        return _memory.allocate(size)

    def trim(self) -> None:
        _memory.trim()

    def reusing_memory(self) -> AbstractContextManager[None]:
        return _memory.reusing_freed()

    def cache_layout(self, shape: CacheShape, block_size: int) -> CacheLayout:
        return attention.cache_layout(shape, block_size)

    def upload(self, values: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        # The weights have just flushed every cache, so less code is faster: numpy has far less.
        if into is None:
            return torch.from_numpy(values)
        into.numpy()[tuple(map(slice, values.shape))] = values
        return into

    def gather(self, source: torch.Tensor, places: np.ndarray, into: torch.Tensor) -> None:
        into.numpy()[:] = source.numpy()[places]

    def scatter(self, target: torch.Tensor, places: np.ndarray, values: torch.Tensor) -> None:
        target.numpy()[places] = values.numpy()

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.library.may_work_aside = True
        try:
            yield
        finally:
            self.library.may_work_aside = False

    def synchronize(self) -> None:
        self.library.join()

    def graph_pool(self) -> GraphPool:
        from vllm_cairn_cpu._capture import CpuGraphPool

        return CpuGraphPool(self.library)
