"""The portable definitions of products of 4-bit weights and int8 activations."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation
from vllm_cairn_moe.ops import multiply_by_expert
from vllm_cairn_quant_layers.nibbles import by_column, unpacked
from vllm_cairn_w8a8.ops import mixed, rounded

__all__ = ["Int4Weight", "int4_grouped_linear", "int4_linear", "pack_int4"]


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
