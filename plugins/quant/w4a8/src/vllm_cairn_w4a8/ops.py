"""The portable definitions of rounding to 4-bit weights, and of their products with int8 inputs."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn_moe.ops import multiply_by_expert
from vllm_cairn_quant_layers.nibbles import by_column, unpacked
from vllm_cairn_w8a8.ops import mixed, rounded

__all__ = ["Int4Weight", "int4_grouped_linear", "int4_linear", "pack_int4", "round_to_int4"]

GROUP, BLOCK = 32, 64
_PEAK_CODES = -7.2, -7.8, -8.4, -9.0  # What a group's largest weight is tried as.
_TINY = 1e-30


@attrs.frozen
class Int4Weight:
    """A matrix of `rows` outputs by `columns` inputs, or a stack of them, for inputs of `dtype`.

    `codes` is uint8 [..., rows, columns / 2], with the even column in the low bits. Each `group`
    columns of a row share an entry of `scales`, which is fp32 [..., rows, groups] and may be
    negative. The last group may be short. A weight is (code - 8) * scale.

    An input is `mixed` as for W8A8, and then rounded to int8 with its token's own scale.

    A `format` other than "plain" is a device's, which then keeps what it likes in these tensors.
    """

    codes: Any
    scales: Any
    rows: int
    columns: int
    dtype: torch.dtype
    group: int
    mixing: int = 1
    format: str = "plain"

    input_scale: ClassVar[None] = None  # Each token has its own.


@Operation
def pack_int4(weight: Int4Weight) -> Int4Weight:
    """Store a plain `weight` for the products."""
    return weight


@Operation
def int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None) -> Tensor:
    """The outputs of a matrix, plus `bias`."""
    codes, own_scales = rounded(mixed(x, weight.mixing))
    out = functional.linear(codes, _floats(weight, ...)) * own_scales
    return (out if bias is None else out + bias).to(x.dtype)


@Operation
def int4_grouped_linear(x: Tensor, weight: Int4Weight, counts: Tensor) -> Tensor:
    """The same for each expert's rows of `x`. Any later rows get junk."""
    codes, own_scales = rounded(mixed(x, weight.mixing))
    out = codes.new_empty(len(x), weight.rows)
    outside_graph(multiply_by_expert, codes, lambda expert: _floats(weight, expert), counts, out)
    return (out * own_scales).to(x.dtype)


def _floats(weight: Int4Weight, which: Any) -> Tensor:
    scales = by_column(weight.scales[which], weight.group, weight.columns)
    return (unpacked(weight.codes[which]) - 8) * scales


@Composite
def round_to_int4(values: Tensor, passing: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales for `values`, which are fp32 [blocks, 64 columns, rows].

    The codes are from -8 to 7 and have that shape. The scales are [blocks, 2 groups, rows].
    `passing` is [blocks, to, from]: how much of one column's error is taken from another.
    """
    values, scales = values.clone(), []
    for start in range(0, BLOCK, GROUP):
        stop = start + GROUP
        scale = _best_scale(values[:, start:stop])
        errors = torch.empty_like(values[:, start:stop])
        for column in range(start, stop):
            own, error = values[:, column], errors[:, column - start]
            codes = (own / scale).round_().clamp_(-8, 7)
            torch.addcmul(own, codes, scale, value=-1, out=error)
            own.copy_(codes)
            shares = passing[:, column + 1 : stop, column, None]
            values[:, column + 1 : stop].addcmul_(shares, error[:, None], value=-1)
        values[:, stop:] -= passing[:, stop:, start:stop] @ errors
        scales.append(scale)
    return values, torch.stack(scales, 1)


def _best_scale(group: Tensor) -> Tensor:
    """The one with the least squared error, as bf16 holds it. Its sign gives the peak -8's side."""
    low, high = group.amin(1), group.amax(1)
    peak = torch.where(high > -low, high, low)
    best, most = torch.full_like(peak, _TINY), torch.zeros_like(peak)
    for code in _PEAK_CODES:
        codes = (group * (code / peak)[:, None]).round_().clamp_(-8, 7)
        overlap = (codes * group).sum(1)
        scale = overlap / codes.square_().sum(1)
        is_better = scale * overlap > most  # Never for a group of zeros, which gives NaN.
        best, most = scale.where(is_better, best), (scale * overlap).where(is_better, most)
    return best.bfloat16().float()
