"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable

import numpy as np
import torch

from vllm_cairn.checks import Example, Trial, noise, sized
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


def _add_by_expert(
    device: Device, slots: int = 3, rank: int = 8, widths: tuple[int, int] = (200, 70)
) -> Callable[[], torch.Tensor]:
    counts, own = np.array([2, 0, 3]), np.array([slots - 1, -1, 0, slots // 2, -1])
    places = np.where(own < 0, -1, np.arange(3).repeat(counts) * slots + own).astype(np.int32)
    x, before = noise(device, 5, widths[0]), noise(device, 5, widths[1] + 16)
    down, up = (noise(device, 3, slots, rank, width) for width in widths)
    arguments = (
        x,
        down / (widths[0] * rank) ** 0.5,
        up,
        device.upload(places),
        device.upload(counts),
    )

    def run() -> torch.Tensor:
        out = before.clone()
        ops.add_low_rank_by_expert(*arguments, out[:, 16:])
        return out

    return run


def _by_expert_like(
    x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, *_: object
) -> list[Example]:
    sizes = {"slots": up.shape[1], "rank": up.shape[2], "widths": (down.shape[3], up.shape[3])}
    return [sized("add_low_rank_by_expert", _add_by_expert, x.dtype, **sizes)]


EXAMPLES = [
    Example("add_low_rank", "three adapters and none", _add),
    Example("add_low_rank_by_expert", "with an idle expert", _add_by_expert),
]
TRIALS = [Trial(ops.add_low_rank_by_expert, _by_expert_like)]
