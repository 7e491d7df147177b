"""What `cairn check` runs."""

from collections.abc import Callable

import numpy as np
import torch

from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_lora import ops


def _add(device: Device) -> Callable[[], torch.Tensor]:
    x, before = noise(device, 5, 200), noise(device, 5, 100)
    down, up = noise(device, 3, 8, 200) / 14, noise(device, 3, 8, 70)
    slots = device.upload(np.array([2, -1, 0, 0, 1], np.int32))

    def run() -> torch.Tensor:
        out = before.clone()
        ops.add_low_rank(x, down, up, slots, out[:, 20:90])
        return out

    return run


EXAMPLES = [Example("add_low_rank", "three adapters and none", _add)]
