"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial

import attrs
import torch

from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_quant_layers.trials import cut_down_groups, idle_first
from vllm_cairn_w4a8 import ops

Run = Callable[[], torch.Tensor]

_TOKENS = 37
# An input halfway between two codes may be rounded either way, and a device may not round at all.
_TOLERANCE = 2e-2


def _weight(
    device: Device,
    *stack: int,
    rows: int = 128,
    columns: int = 256,
    group: int = 32,
    mixing: int = 1,
) -> ops.Int4Weight:
    codes = torch.randint(256, (*stack, rows, columns // 2), dtype=torch.uint8)
    sizes = 0.5 + torch.rand(*stack, rows, -(-columns // group))
    scales = (sizes * torch.randn_like(sizes).sign() / 8 / (columns / mixing) ** 0.5).bfloat16()
    stored = codes.to(device.torch_device), scales.float().to(device.torch_device)
    dtype = device.settings.dtype
    return ops.pack_int4(ops.Int4Weight(*stored, rows, columns, dtype, group, mixing))


def _inputs(device: Device, weight: ops.Int4Weight) -> torch.Tensor:
    """Coarse enough to be mixed exactly: a rounding there could move a whole step of int8."""
    return (noise(device, _TOKENS, weight.columns) * 4).round() / 4


def _linear(device: Device, biased: bool = False, **sizes: int) -> Run:
    weight = _weight(device, **sizes)
    bias = noise(device, weight.rows) if biased else None
    return partial(ops.int4_linear, _inputs(device, weight), weight, bias)


def _grouped(device: Device, experts: int = 4, **sizes: int) -> Run:
    weight, counts = _weight(device, experts, **sizes), idle_first(device, _TOKENS, experts)
    return partial(ops.int4_grouped_linear, _inputs(device, weight), weight, counts)


def _like(weight: ops.Int4Weight) -> list[Example]:
    def use(name: str, prepare: Callable[..., Run], rows: int, **others: int) -> Example:
        sizes = {"mixing": weight.mixing, **cut_down_groups(rows, weight.columns, weight.group)}
        example = sized(name, prepare, weight.dtype, **sizes, **others)
        return attrs.evolve(example, tolerance=_TOLERANCE)

    if weight.codes.dim() == 3:
        grouped = partial(use, "int4_grouped_linear", _grouped)
        return [grouped(weight.rows), grouped(64, experts=len(weight.codes))]
    return [use("int4_linear", _linear, weight.rows, biased=biased) for biased in (False, True)]


_example = partial(Example, tolerance=_TOLERANCE)

EXAMPLES = [
    _example("int4_linear", "by channel, with a bias", partial(_linear, group=256, biased=True)),
    _example("int4_linear", "mixed, in groups", partial(_linear, mixing=64)),
    _example("int4_grouped_linear", "by channel", partial(_grouped, group=256)),
    _example("int4_grouped_linear", "in groups of 256", partial(_grouped, columns=512, group=256)),
    _example("int4_grouped_linear", "mixed, in groups", partial(_grouped, mixing=64)),
]

TRIALS = [Trial(ops.pack_int4, _like, readers=(ops.int4_linear, ops.int4_grouped_linear))]
