"""Products with int4 weights, and with int8 weights that meet float inputs.

The limits are from torch_npu's pages, and from CANN's for aclnnWeightQuantBatchMatmulV2,
aclnnQuantMatmulV5 and aclnnGroupedMatmulV5. An int32 holds eight int4 along N, the first in its
lowest bits (op-plugin, ConvertWeightToINT4PackKernelNpuOpApi.cpp).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._operators import HALVES, operator, require

Product = Callable[[int, slice], Tensor]
"""The fp32 result of one matrix of a stack, for some rows of x."""

_A8W4_GROUP = 256


def outputs_of(weight: Tensor) -> int:
    return weight.shape[-1] * (8 if weight.dtype is torch.int32 else 1)


def _integers(matrix: Tensor) -> Tensor:
    if matrix.dtype is torch.int8:
        return matrix.float()
    to_top = torch.arange(28, -1, -4, dtype=torch.int32, device=matrix.device)
    return ((matrix[..., None] << to_top) >> 28).flatten(1).float()


def _along_k(values: Tensor, size: int, depth: int) -> Tensor:
    return values.reshape(-1, values.shape[-1]).float().repeat_interleave(size, 0)[:depth]


def _antiquantized(matrix: Tensor, scale: Tensor, offset: Tensor | None, size: int) -> Tensor:
    """The card expands tiles of the weight to the scale's dtype, and multiplies those."""
    added = 0 if offset is None else _along_k(offset, size, len(matrix))
    return (
        ((_integers(matrix) + added) * _along_k(scale, size, len(matrix))).to(scale.dtype).float()
    )


def _require_layout(weight: Tensor, *others: Tensor | None) -> None:
    require(weight.dtype in (torch.int8, torch.int32), "the weight must be int8, or int4 in int32")
    given = [each for each in (weight, *others) if each is not None]
    require(all(each.is_contiguous() for each in given), "only contiguous weights are emulated")
    require(max(weight.shape[-2], outputs_of(weight)) < 65536, "K and N must be below 65536")


@operator(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale,"
    " Tensor? antiquant_offset=None, *, int antiquant_group_size=0) -> Tensor"
)
def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    antiquant_group_size: int = 0,
) -> Tensor:
    require(x.dim() == weight.dim() == 2 and x.shape[1] == len(weight), "x is [M,K], weight [K,N]")
    require(x.numel() and weight.numel(), "neither may be empty")
    _require_layout(weight, scale, offset)
    require(x.dtype in HALVES and scale.dtype is x.dtype, "x and the scale need one 16-bit dtype")
    depth, size = len(weight), antiquant_group_size
    require(size % 32 == 0 and 0 <= size < depth, "a group must be a multiple of 32 below K")
    size = size or depth
    require(scale.shape == (-(-depth // size), outputs_of(weight)), "the scale must be [groups,N]")
    if offset is not None:
        alike = (offset.shape, offset.dtype) == (scale.shape, scale.dtype)
        require(alike, "the offset must be as the scale")
    return (x.float() @ _antiquantized(weight, scale, offset, size)).to(x.dtype)


def grouped_weight_only(x: Tensor, stack: Tensor, scales: Any, offsets: Any) -> Product:
    # CANN 8.5's aclnn_grouped_matmul.cpp refuses a call without the offset.
    require(scales and offsets, "antiquant_scale and antiquant_offset must both be given")
    (scale,), (offset,) = scales, offsets
    _require_layout(stack, scale, offset)
    alike = x.dtype in HALVES and scale.dtype is offset.dtype is x.dtype
    require(alike, "x, the scale and the offset need one 16-bit dtype")
    fits = scale.dim() in (2, 3) and (len(scale), scale.shape[-1]) == (
        len(stack),
        outputs_of(stack),
    )
    require(fits and offset.shape == scale.shape, "scale and offset must be [E,N] or [E,groups,N]")
    groups = scale.shape[1] if scale.dim() == 3 else 1
    if scale.dim() == 3:
        require(stack.dtype is torch.int32, "int8 weights have no groups")
        require(stack.shape[1] % groups == 0, "the groups must divide K")
        require((offset == 0).all(), "only weights by channel may have offsets other than zero")
    size = stack.shape[1] // groups
    return lambda e, rows: x[rows].float() @ _antiquantized(stack[e], scale[e], offset[e], size)


def _require_a8w4(x: Tensor, weight: Tensor, scale: Tensor, bias: Any, own: Any) -> None:
    _require_layout(weight, scale)
    stacked, width = weight.shape[:-2], outputs_of(weight)
    fits = scale.dim() == weight.dim() and (*scale.shape[:-2], scale.shape[-1]) == (*stacked, width)
    require(fits and scale.dtype is torch.int64, "the scale must be int64, with a row for a group")
    require((scale >> 32 == 0).all(), "a scale is the bits of an fp32, with zeros above them")
    fits = bias is not None and (bias.dtype, bias.shape) == (torch.float32, (*stacked, width))
    require(fits, "8 times the sum of each output's weights must be given, in fp32")
    fits = own is not None and own.dtype is torch.float32 and len(own) == own.numel() == len(x)
    require(fits, "each token needs an fp32 scale")


def _in_halves(x: Tensor, matrix: Tensor, scale: Tensor, bias: Tensor, own: Tensor) -> Tensor:
    """The cube takes x as two int4, of which the lower lacks 8 (op-plugin's test of A8W4)."""
    upper, lower = (x >> 4).float(), (x & 15).float() - 8
    factors = _along_k(scale.int().view(torch.float32), len(matrix) // len(scale), len(matrix))
    weights = _integers(matrix) * factors
    return (16 * upper @ weights + lower @ weights + bias) * own.view(-1, 1)


def dense_a8w4(
    x: Tensor, weight: Tensor, scale: Tensor, offset: Any, own: Any, group_sizes: Any
) -> Tensor:
    _require_a8w4(x, weight, scale, offset, own)
    # CANN's newest page also has a form by channel, which the wheel's Meta kernel refuses.
    whole = group_sizes == [0, 0, _A8W4_GROUP] and len(weight) == _A8W4_GROUP * len(scale)
    require(whole and own.dim() == 2, "A8W4 needs whole groups of 256, and token scales as [M,1]")
    require(len(weight) < 29576, "K must be below 29576")
    return _in_halves(x, weight, scale, offset, own)


def grouped_a8w4(
    x: Tensor, stack: Tensor, scales: Any, biases: Any, owns: Any, tuning: list[int] | None
) -> Product:
    require(scales and biases and owns, "A8W4 needs scale, bias and per_token_scale")
    (scale,), (bias,), (own,) = scales, biases, owns
    _require_a8w4(x, stack, scale, bias, own)
    depth, groups = stack.shape[1], scale.shape[1]
    require(depth % 64 == 0 and depth <= 18432, "K must be a multiple of 64, up to 18432")
    require(groups == 1 or depth == _A8W4_GROUP * groups, "groups must be of 256")
    require(len(tuning or ()) <= 1, "only the expected rows of an expert are emulated as tuning")
    # Both rules are from ops-transformer's grouped_matmul_tiling.cpp.
    expected = (tuning and tuning[0]) or len(x) // len(stack)
    require(0 <= expected <= len(x), "an expert cannot be expected to get more rows than x has")
    # A card would do this, in unplanned memory.
    stays_packed = groups > 1 or not expected or outputs_of(stack) // expected > 4
    require(stays_packed, "with so many rows for each expert, it expands the whole stack to int8")
    inputs = x.clone()
    x.fill_(127)  # It splits x in place.
    return lambda e, rows: _in_halves(inputs[rows], stack[e], scale[e], bias[e], own[rows])
