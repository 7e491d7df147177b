"""Running an example on a device, and judging its result."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import attrs
import torch
import torch.distributed as dist
from vllm.distributed import get_world_group
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_cairn.checks import Example
from vllm_cairn.device import Device, PlainDevice
from vllm_cairn.kernels import Kernel, other_kernels
from vllm_cairn.settings import Settings

__all__ = ["all_ranks_arrive", "error_of", "limit_of", "prepared"]

# The largest error as a share of the largest value: a few roundings of the dtype.
_LIMITS = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@attrs.frozen
class _Roomy(Settings):
    own_dtype: torch.dtype = attrs.field(kw_only=True)
    max_length = max_tokens = 512
    max_requests, max_drafts, max_rows = 8, 0, 9

    @property
    def dtype(self) -> torch.dtype:
        return self.own_dtype


@contextmanager
def prepared(
    example: Example, device: Device, kernels: Iterable[Kernel]
) -> Iterator[Callable[[], torch.Tensor]]:
    """Yield the function that runs `example`. Within the block, `kernels` are the only ones."""
    roomy, settings = copy.copy(device), device.settings
    given = {str(each.alias): getattr(settings, each.name) for each in attrs.fields(Settings)}
    roomy.settings = _Roomy(**given, own_dtype=example.dtype or settings.dtype)
    with (
        other_kernels(kernels),
        torch.no_grad(),
        # It may be run while a model is loading, under that model's defaults.
        torch.device("cpu"),
        set_default_torch_dtype(torch.float32),
        torch.random.fork_rng([]),
    ):
        torch.default_generator.manual_seed(0)
        yield example.prepare(roomy)


def error_of(example: Example, result: torch.Tensor, settings: Settings) -> float:
    """How far `result` is from the host's portable one, as a share of its largest value."""
    oracle = attrs.evolve(example, prepare=example.alone or example.prepare)
    with prepared(oracle, PlainDevice(settings, 0), []) as run:
        expected = run()
    if result.shape != expected.shape:
        return float("inf")
    scale = expected.abs().max() if expected.is_floating_point() else 1
    return float((result.cpu().double() - expected.double()).abs().max() / scale)


def limit_of(example: Example, settings: Settings) -> float:
    """The largest `error_of` a result that is right."""
    return max(example.tolerance, _LIMITS.get(example.dtype or settings.dtype, 0.0))


def all_ranks_arrive(patience: timedelta | None) -> bool:
    """Wait on the host for every rank of every engine, unless that takes longer than `patience`.

    A rank whose exchange raised may have left the others in it. After False, it can only exit.
    """
    meeting = dist.barrier(get_world_group().cpu_group, async_op=True)
    try:
        meeting.wait(patience) if patience else meeting.wait()
    except RuntimeError:
        if not patience:
            raise
        return False
    return True
