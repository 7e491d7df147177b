"""What `cairn check` runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch

from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_w8a8 import ops

Run = Callable[[], torch.Tensor]

_TOKENS, _ROWS, _COLUMNS = 37, 96, 256


def _weight(device: Device, mixing: int, *stack: int) -> ops.Int8Weight:
    matrices = torch.randn(*stack, _ROWS, _COLUMNS) / _COLUMNS**0.5
    codes, scales = (each.to(device.torch_device) for each in ops.quantized(matrices, mixing))
    return ops.Int8Weight(codes, scales, _ROWS, _COLUMNS, device.settings.dtype, mixing)


def _inputs(device: Device) -> torch.Tensor:
    """Coarse enough to be mixed exactly: a rounding there could move a whole step of int8."""
    return (noise(device, _TOKENS, _COLUMNS) * 4).round() / 4


def _linear(device: Device, mixing: int = 1, static: bool = False, biased: bool = False) -> Run:
    weight = _weight(device, mixing)
    if static:
        offsets = torch.randint(-9999, 9999, (_ROWS,), dtype=torch.int32).to(device.torch_device)
        inputs: Any = {"input_scale": 0.023, "input_offset": -11}
        weight = attrs.evolve(weight, scales=weight.scales * 0.023, offsets=offsets, **inputs)
    x, bias = _inputs(device), noise(device, _ROWS) if biased else None
    return partial(ops.int8_linear, x, ops.pack_int8(weight, False), bias, x.dtype)


def _grouped(device: Device, mixing: int) -> Run:
    counts = torch.tensor([1, 0, _TOKENS - 10, 2, 7]).to(device.torch_device)
    weight = ops.pack_int8(_weight(device, mixing, len(counts)), False)
    return partial(ops.int8_grouped_linear, _inputs(device), weight, counts)


def _embed(device: Device) -> Run:
    tokens = torch.randint(_ROWS, (_TOKENS,)).to(device.torch_device)
    return partial(ops.int8_embed, tokens, ops.pack_int8(_weight(device, 64), True))


EXAMPLES = [
    Example("int8_linear", "dynamic, with a bias", partial(_linear, biased=True)),
    Example("int8_linear", "static", partial(_linear, static=True)),
    Example("int8_linear", "static, with a bias", partial(_linear, static=True, biased=True)),
    Example("int8_linear", "mixed", partial(_linear, mixing=64)),
    Example("int8_grouped_linear", "with an idle expert", partial(_grouped, mixing=1)),
    Example("int8_grouped_linear", "mixed", partial(_grouped, mixing=64)),
    Example("int8_embed", "mixed", _embed),
]
