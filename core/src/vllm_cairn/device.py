"""What a device plugin supplies."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import numpy as np
import torch

from vllm_cairn._shapes import CacheLayout, CacheShape
from vllm_cairn.capture import GraphPool
from vllm_cairn.settings import Settings

__all__ = ["Device", "PlainDevice"]


class Device(ABC):
    """One worker's processor. The class describes it; an instance exists only in a worker."""

    torch_type: ClassVar[str]
    """The `torch.device` type of its tensors."""

    dispatch_key: ClassVar[str]
    """torch's dispatch key for those tensors."""

    collectives: ClassVar[str]
    """The `torch.distributed` backend."""

    fabric: ClassVar[str | None] = None
    """What other hosts reach its memory by, as Mooncake names it. None if that is the host's."""

    queues_work: ClassVar[bool] = False
    """Whether the host goes on while it works, so that it stands idle after a wait for all work."""

    works_aside: ClassVar[bool] = False
    """Whether it has an `aside`, as a device that queues no work may."""

    block_size: ClassVar[int]
    """Tokens per scheduler block, unless the user gives `--block-size`."""

    prompt_chunk: ClassVar[int | None] = None
    """The default `--long-prefill-token-threshold`, for a device on which a whole step is long."""

    graph_sizes: ClassVar[tuple[int, ...]] = ()
    """The token counts that are worth capturing. Empty if the device cannot capture."""

    graph_mode: ClassVar[str] = "FULL"
    """The `cudagraph_mode` that suits it, unless the user gives one."""

    fast_quantizations: ClassVar[tuple[str, ...]] = ()
    """Values of `--quantization` that are known to decode faster than floats, the fastest first."""

    visibility_variable: ClassVar[str | None] = None
    """The environment variable that lists the cards which a process may use."""

    ray_resource: ClassVar[str | None] = None
    """Ray's name for one card."""

    torch_device: torch.device

    def __init__(self, settings: Settings, local_rank: int) -> None:
        """`local_rank` is the worker's place on its host, and so the number of its card."""
        self.settings = settings
        self.local_rank = local_rank

    @classmethod  # noqa: B027
    def prepare_process(cls) -> None:
        """Runs in each process as vLLM is imported. It is the place for environment defaults."""

    @classmethod  # noqa: B027
    def select(cls, device: torch.device) -> None:
        """Make `device` the calling thread's card. vLLM does this in the threads that it starts."""

    def prepare_groups(self) -> None:  # noqa: B027
        """Runs once vLLM's process groups exist, before they exchange any tensor of the device."""

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up log."""

    @abstractmethod
    def cache_budget(
        self, utilization: float | None, one_context: int, dummy_run: Callable[[], None]
    ) -> int:
        """Bytes for the caches, when the user gave no `--kv-cache-memory-bytes`.

        `utilization` is `--gpu-memory-utilization`, if given. `one_context` is what a single
        request of full length needs. `dummy_run` warms the stages up, graphs included, and runs
        the largest step, so that the device can measure what they take.
        """

    def allocate(self, size: int) -> torch.Tensor:
        """`size` zeroed bytes that will live as long as the engine."""
        return torch.zeros(size, dtype=torch.uint8, device=self.torch_device)

    def park(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Move `tensors` to the host, and leave them empty. The function returned undoes that.

        They include every view of their memory, and stay as they were if it raises.
        A device that has the host's memory does nothing.
        """
        return lambda: None

    def editing(self, tensor: torch.Tensor) -> AbstractContextManager[torch.Tensor]:
        """A packed `tensor` in row-major order. Changes to that reach it at its old address."""
        return nullcontext(tensor)

    def trim(self) -> None:  # noqa: B027
        """Give the memory that no tensor uses back to the system."""

    def reusing_memory(self) -> AbstractContextManager[None]:
        """Within the block, large tensors come and go, and their memory is worth keeping."""
        return nullcontext()

    def cache_layout(self, shape: CacheShape, block_size: int) -> CacheLayout:
        """How to store a cache whose scheduler blocks hold `block_size` tokens."""
        return CacheLayout(block_size)

    def upload(self, values: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        """Put `values` on the device, without waiting. The caller does not change them later.

        They fill the start of each dimension of `into`, which may be larger, and is returned.
        """
        source = torch.from_numpy(values)
        if into is None:
            return source.to(self.torch_device)
        into[tuple(map(slice, values.shape))].copy_(source)
        return into

    def gather(self, source: torch.Tensor, places: np.ndarray, into: torch.Tensor) -> None:
        """`into[:] = source[places]`, for integers in one dimension, without waiting."""
        into.copy_(source.index_select(0, self.upload(places)))

    def scatter(self, target: torch.Tensor, places: np.ndarray, values: torch.Tensor) -> None:
        """`target[places] = values`, for integers in one dimension, without waiting."""
        # Not `scatter_`, for which some devices copy all of the target.
        target[self.upload(places)] = values.to(target.dtype)

    def download(self, *tensors: torch.Tensor) -> Callable[[], list[np.ndarray]]:
        """Start copying to the host. The function returned waits, once, for all of `tensors`."""
        copies = [tensor.cpu().numpy() for tensor in tensors]
        return lambda: copies

    def aside(self) -> AbstractContextManager[None]:
        """Within the block, `Graph.launch` may return before it is done.

        The caller then leaves its inputs, its result and the caches alone until `synchronize`.
        """
        return nullcontext()

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work given to the device."""

    def graph_pool(self) -> GraphPool:
        """A new pool. A device that lists `graph_sizes` implements this."""
        raise NotImplementedError(f"{type(self).__name__} cannot capture graphs")

    def start_profile(self, name: str) -> Callable[[], None]:
        """Start tracing as `--profiler-config` says. The function returned stops, and writes."""
        config = self.settings.vllm_config.profiler_config
        profiler = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            record_shapes=config.torch_profiler_record_shapes,
            profile_memory=config.torch_profiler_with_memory,
            with_stack=config.torch_profiler_with_stack,
            with_flops=config.torch_profiler_with_flops,
            on_trace_ready=torch.profiler.tensorboard_trace_handler(
                config.torch_profiler_dir, name, config.torch_profiler_use_gzip
            ),
        )
        profiler.start()
        return profiler.stop


class PlainDevice(Device):
    """The least that a device can be: the host, with every operation's portable definition."""

    torch_type = "cpu"
    dispatch_key = "CPU"
    collectives = "gloo"
    block_size = 16
    torch_device = torch.device("cpu")

    def describe(self) -> str:
        return "no kernels"

    def cache_budget(
        self, utilization: float | None, one_context: int, dummy_run: Callable[[], None]
    ) -> int:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return one_context if utilization is None else int(utilization * memory)

    def synchronize(self) -> None:
        """Every operation has finished when it returns."""
