"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_moe.ops import biased_product
from vllm_cairn_moe.placement import PackedProduct
from vllm_cairn_mxfp4 import ops
from vllm_cairn_quant_layers.trials import cut_down_groups, idle_first

Run = Callable[[], torch.Tensor]

_TOKENS = 37


def _weight(
    device: Device, *stack: int, rows: int = 128, columns: int = 128, group: int = 32
) -> ops.Mxfp4:
    codes = torch.randint(256, (*stack, rows, columns // 2), dtype=torch.uint8)
    scales = torch.randint(118, 124, (*stack, rows, columns // group), dtype=torch.uint8)
    stored = codes.to(device.torch_device), scales.to(device.torch_device)
    return ops.pack_mxfp4(ops.Mxfp4(*stored, rows, columns, device.settings.dtype))


def _linear(device: Device, biased: bool = False, **sizes: int) -> Run:
    weight = _weight(device, **sizes)
    bias = noise(device, weight.rows) if biased else None
    return partial(ops.mxfp4_linear, noise(device, _TOKENS, weight.columns), weight, bias)


def _grouped(device: Device, experts: int = 4, biased: bool = False, **sizes: int) -> Run:
    weight, counts = _weight(device, experts, **sizes), idle_first(device, _TOKENS, experts)
    x, product = noise(device, _TOKENS, weight.columns), PackedProduct(ops.grouped_mxfp4, weight)
    if biased:
        return partial(biased_product, x, product, noise(device, experts, weight.rows), counts)
    return partial(product, x, counts)


def _like(weight: ops.Mxfp4) -> list[Example]:
    def use(name: str, prepare: Callable[..., Run], rows: int, **others: int) -> Example:
        sizes = cut_down_groups(rows, weight.columns, 32)
        return sized(name, prepare, weight.dtype, **sizes, **others)

    if weight.codes.dim() == 3:
        grouped = partial(use, "grouped_mxfp4", _grouped)
        return [grouped(weight.rows), grouped(64, experts=len(weight.codes), biased=True)]
    return [use("mxfp4_linear", _linear, weight.rows, biased=biased) for biased in (False, True)]


EXAMPLES = [
    Example("mxfp4_linear", "with a bias", partial(_linear, biased=True)),
    Example("grouped_mxfp4", "with an idle expert", _grouped),
    Example("biased_product", "of MXFP4 experts", partial(_grouped, biased=True)),
]

TRIALS = [
    Trial(ops.pack_mxfp4, _like, readers=(ops.mxfp4_linear, ops.grouped_mxfp4, biased_product))
]
