"""Norms that torch_npu's operators would need copies for, and rounding a product's inputs."""

from typing import Any

import torch
from torch import Tensor

from vllm_cairn_ascend_triton._kernels._rows import MIXING, WIDEST, launch
from vllm_cairn_ascend_triton._launching import BELOW, offer

_HALVES = torch.float16, torch.bfloat16
# Mixing passes each tile between two kinds of cores, which suits only steps of few tokens.
_MOST_MIXED, _MOST_MIXED_FOR_EXPERTS = 256, 4096


def _takes_rows(x: Tensor, width: int) -> bool:
    return x.dtype in _HALVES and x.numel() > 0 and x.stride(-1) == 1 and width <= WIDEST


def _fits_norm(x: Tensor, residual: Tensor | None, scale: Tensor | None) -> bool:
    if scale is not None and (scale.shape != x.shape[-1:] or not scale.is_contiguous()):
        return False
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        return False
    return _takes_rows(x, x.shape[-1]) and (residual is None or residual.is_contiguous())


def _suits_the_operator(x: Tensor, scale: Tensor | None) -> bool:
    return scale is not None and scale.dtype is x.dtype and x.is_contiguous()


def _takes_norm(x: Tensor, residual: Tensor | None, scale: Tensor | None, _: float) -> bool:
    return _fits_norm(x, residual, scale) and not _suits_the_operator(x, scale)


def _takes_rounding(x: Tensor, weight: Any, counts: Tensor | None) -> bool:
    most = _MOST_MIXED if counts is None else _MOST_MIXED_FOR_EXPERTS
    mixes = weight.mixing == MIXING and x.numel() <= most * x.shape[-1]
    return (
        x.dtype is weight.dtype and _takes_rows(x, weight.columns) and (mixes or weight.mixing == 1)
    )


def _takes_inputs(x: Tensor, weight: Any, counts: Tensor | None) -> bool:
    return weight.mixing > 1 and _takes_rounding(x, weight, counts)


def _takes_rounded_norm(
    x: Tensor, residual: Tensor | None, scale: Tensor | None, epsilon: float, weight: Any
) -> bool:
    return _fits_norm(x, residual, scale) and _takes_rounding(x, weight, None)


KERNELS = [
    offer(
        "rms_norm",
        lambda x, scale, epsilon: launch(x, None, scale, epsilon)[0],
        lambda x, scale, epsilon: _takes_norm(x, None, scale, epsilon),
    ),
    offer("add_rms_norm", launch, _takes_norm),
    offer(
        "vllm_cairn_w8a8.ops:round_inputs",
        lambda x, weight, counts: launch(x, weight=weight, counts=counts)[0],
        _takes_inputs,
    ),
    offer(
        "vllm_cairn_w8a8.ops:round_norm",
        lambda *given: launch(*given[:4], weight=given[4]),
        _takes_rounded_norm,
        BELOW,
    ),
    offer(
        "vllm_cairn_w8a8.ops:round_gate",
        lambda x, weight, counts: launch(x, gates=True, weight=weight, counts=counts)[0],
        _takes_rounding,
        BELOW,
    ),
]
