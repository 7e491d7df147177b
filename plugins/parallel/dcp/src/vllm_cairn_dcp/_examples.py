"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_dcp import ops
from vllm_cairn_dcp._index import NO_LSE


def _merge(
    device: Device, parts: int = 4, heads: int = 6, width: int = 512
) -> Callable[[], torch.Tensor]:
    lses = 3 * torch.randn(parts, 5, heads)
    lses[1:3, 0] = NO_LSE
    results = noise(device, parts, 5, heads, width)
    return partial(ops.merge_attention, results, lses.to(device.torch_device))


def _like(results: torch.Tensor, lses: torch.Tensor) -> list[Example]:
    parts, _, heads, width = results.shape
    return [sized("merge_attention", _merge, results.dtype, parts=parts, heads=heads, width=width)]


EXAMPLES = [Example("merge_attention", "with empty shards", _merge)]
TRIALS = [Trial(ops.merge_attention, _like)]
