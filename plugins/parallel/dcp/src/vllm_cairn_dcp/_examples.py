"""What `cairn check` runs."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_dcp import ops
from vllm_cairn_dcp._index import NO_MASS


def _merge(device: Device) -> Callable[[], torch.Tensor]:
    masses = 3 * torch.randn(4, 5, 6)
    masses[1:3, 0] = NO_MASS
    results = noise(device, 4, 5, 6, 512)
    return partial(ops.merge_attention, results, masses.to(device.torch_device))


EXAMPLES = [Example("merge_attention", "with empty shards", _merge)]
