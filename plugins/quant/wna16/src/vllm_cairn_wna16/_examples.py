"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_quant_layers.trials import cut_down_groups, idle_first
from vllm_cairn_wna16 import ops

Run = Callable[[], torch.Tensor]

_TOKENS = 37


def _weight(
    device: Device,
    *stack: int,
    rows: int = 128,
    columns: int = 256,
    bits: int = 4,
    group: int = 64,
    zeros: bool = False,
    ordered: bool = False,
) -> ops.GroupWeight:
    place, dtype = device.torch_device, device.settings.dtype
    groups = *stack, rows, -(-columns // group)
    codes = torch.randint(256, (*stack, rows, columns * bits // 8), dtype=torch.uint8)
    scales = ((0.5 + torch.rand(groups)) / 2**bits / columns**0.5).to(dtype).float()
    points = torch.randint(2**bits, groups, dtype=torch.uint8).to(place) if zeros else None
    order = torch.rand(*stack, columns).argsort().int().to(place) if ordered else None
    plain = ops.GroupWeight(
        codes.to(place), scales.to(place), points, rows, columns, dtype, bits, group, order
    )
    return ops.pack_wna16(plain)


def _linear(device: Device, biased: bool = False, **sizes: Any) -> Run:
    weight = _weight(device, **sizes)
    bias = noise(device, weight.rows) if biased else None
    return partial(ops.wna16_linear, noise(device, _TOKENS, weight.columns), weight, bias)


def _grouped(device: Device, experts: int = 4, **sizes: Any) -> Run:
    weight, counts = _weight(device, experts, **sizes), idle_first(device, _TOKENS, experts)
    return partial(ops.wna16_grouped_linear, noise(device, _TOKENS, weight.columns), weight, counts)


def _like(weight: ops.GroupWeight) -> list[Example]:
    def use(name: str, prepare: Callable[..., Run], rows: int, **others: int) -> Example:
        sizes = cut_down_groups(rows, weight.columns, weight.group)
        kinds = {"zeros": weight.zeros is not None, "ordered": weight.order is not None}
        return sized(name, prepare, weight.dtype, bits=weight.bits, **sizes, **kinds, **others)

    if weight.codes.dim() == 3:
        grouped = partial(use, "wna16_grouped_linear", _grouped)
        return [grouped(weight.rows), grouped(64, experts=len(weight.codes))]
    return [use("wna16_linear", _linear, weight.rows, biased=biased) for biased in (False, True)]


EXAMPLES = [
    Example("wna16_linear", "4 bits, with a bias", partial(_linear, biased=True)),
    Example("wna16_linear", "zero points and an order", partial(_linear, zeros=True, ordered=True)),
    Example("wna16_linear", "a short last group", partial(_linear, columns=320, group=128)),
    Example("wna16_linear", "8 bits by channel", partial(_linear, bits=8, group=256)),
    Example("wna16_grouped_linear", "with an idle expert", _grouped),
    Example("wna16_grouped_linear", "with an order", partial(_grouped, ordered=True)),
    Example("wna16_grouped_linear", "8 bits, zero points", partial(_grouped, bits=8, zeros=True)),
]

TRIALS = [Trial(ops.pack_wna16, _like, readers=(ops.wna16_linear, ops.wna16_grouped_linear))]
