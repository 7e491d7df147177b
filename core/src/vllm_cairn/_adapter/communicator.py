"""vLLM's process groups, and sending its layers' collectives through those that graphs can hold."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch
from vllm.distributed import (
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.platforms import current_platform

from vllm_cairn._adapter.loopback import confined_groups
from vllm_cairn.collectives import Group
from vllm_cairn.settings import Settings

_SET_TIMER_SLACK = 29


class CairnCommunicator(DeviceCommunicatorBase):
    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return self._group().all_reduce(input_)

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self._group().all_gather(input_, dim)

    def _group(self) -> Group:
        return Group(self.rank_in_group, self.world_size, self.device_group)


def join_groups(settings: Settings, rank: int, local_rank: int, address: str) -> None:
    parallel = settings.vllm_config.parallel_config
    seconds = parallel.distributed_timeout_seconds
    timeout = timedelta(seconds=seconds) if seconds else None
    backend = current_platform.dist_backend
    with (
        confined_groups(settings, rank, backend, timeout),
        _dozing_threads() if parallel.world_size_across_dp == 1 else nullcontext(),
    ):
        init_distributed_environment(
            parallel.world_size, rank, address, local_rank, backend, timeout
        )
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )


@contextmanager
def _dozing_threads() -> Iterator[None]:
    """The timeouts of threads that start in this block may run 40 ms late.

    vLLM makes over a dozen gloo groups even for a single rank, and each has a thread that wakes
    every 10 ms. On a small machine that takes a twentieth of a core from the kernels. Ending a
    group waits for its thread, so any later would slow shutdown down.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_TIMER_SLACK, ctypes.c_ulong(40_000_000))
    try:
        yield
    finally:
        prctl(_SET_TIMER_SLACK, ctypes.c_ulong(0))  # The default.
