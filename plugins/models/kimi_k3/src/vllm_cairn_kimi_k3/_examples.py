"""What `cairn check` runs."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_kimi_k3 import ops


def _situ(device: Device) -> Callable[[], torch.Tensor]:
    return partial(ops.situ, 16 * noise(device, 9, 512), 4.0, 25.0)


def _mix(device: Device) -> Callable[[], torch.Tensor]:
    bank, (running, update) = noise(device, 3, 9, 256), noise(device, 2, 9, 256)
    probe = noise(device, 256).float() / 8
    return lambda: torch.cat(ops.mix_residuals(bank, running, update, probe, 1e-5))


EXAMPLES = [
    Example("situ", "both limits", _situ),
    Example("mix_residuals", "three banked sums", _mix),
]
