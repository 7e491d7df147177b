"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_kimi_k3 import ops


def _situ(
    device: Device, width: int = 6144, limits: tuple[float, float | None] = (4.0, 25.0)
) -> Callable[[], Tensor]:
    return partial(ops.situ, 16 * noise(device, 9, width), *limits)


def _grouped_situ(
    device: Device,
    width: int = 6144,
    limits: tuple[float, float | None] = (4.0, 25.0),
    experts: int = 14,
) -> Callable[[], Tensor]:
    x, counts = 16 * noise(device, 24, width), torch.randint(experts, (19,)).bincount(None, experts)
    counts = counts.to(device.torch_device)
    return lambda: ops.grouped_situ(x, *limits, counts)[:19]


def _mix(
    device: Device, width: int = 7168, updates: bool = True, norms: bool = False
) -> Callable[[], Tensor]:
    bank, (running, update) = noise(device, 3, 9, width), noise(device, 2, 9, width)
    probe, scale = noise(device, width).float() / width**0.5, noise(device, width)
    given = bank, running, update if updates else None, probe, 1e-5
    return lambda: torch.cat(
        ops.mix_and_norm(*given, scale) if norms else ops.mix_residuals(*given)
    )


def _situ_like(x: Tensor, *limits: float | None) -> list[Example]:
    return [sized("situ", _situ, x.dtype, width=x.shape[-1], limits=limits)]


def _grouped_like(x: Tensor, *others: Any) -> list[Example]:
    sizes = {"width": x.shape[-1], "limits": others[:2], "experts": len(others[2])}
    return [sized("grouped_situ", _grouped_situ, x.dtype, **sizes)]


def _mix_like(operation: str, _: Tensor, running: Tensor, *others: Any) -> list[Example]:
    form = {"updates": others[0] is not None, "norms": operation == "mix_and_norm"}
    return [sized(operation, _mix, running.dtype, width=running.shape[1], **form)]


EXAMPLES = [
    Example("situ", "both limits", _situ),
    Example("grouped_situ", "with spare rows", _grouped_situ),
    Example("mix_residuals", "three banked sums", _mix),
    Example("mix_and_norm", "three banked sums", partial(_mix, norms=True)),
]

TRIALS = [
    Trial(ops.situ, _situ_like),
    Trial(ops.grouped_situ, _grouped_like),
    *(Trial(op, partial(_mix_like, op.name)) for op in (ops.mix_residuals, ops.mix_and_norm)),
]
