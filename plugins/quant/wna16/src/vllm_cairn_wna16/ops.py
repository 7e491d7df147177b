"""The portable definitions of products of integer weights in groups and float activations."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation
from vllm_cairn_moe.ops import multiply_by_expert
from vllm_cairn_quant_layers.nibbles import by_column, unpacked

__all__ = ["GroupWeight", "pack_wna16", "wna16_grouped_linear", "wna16_linear"]


@attrs.frozen
class GroupWeight:
    """A matrix of `rows` outputs by `columns`, or a stack of them, for inputs of `dtype`.

    `codes` is uint8 [..., rows, columns * bits / 8], where `bits` is 4 or 8. An even column has
    the low half of its byte. Each `group` columns of a row share an entry of `scales`, which is
    fp32 [..., rows, groups], and of `zeros`, which is uint8. The last group may be short. A weight
    is (code - zero) * scale. Without `zeros`, each is 2 ** (bits - 1).

    With an int32 `order` [..., columns], column i meets input `order[i]`. There may then be more
    columns than inputs.

    A `format` other than "plain" is a device's, which then keeps what it likes in these tensors.
    """

    codes: Any
    scales: Any
    zeros: Any
    rows: int
    columns: int
    dtype: torch.dtype
    bits: int
    group: int
    order: Tensor | None = None
    format: str = "plain"


@Operation
def pack_wna16(weight: GroupWeight) -> GroupWeight:
    """Store a plain `weight` for the products."""
    return weight


@Operation
def wna16_linear(x: Tensor, weight: GroupWeight, bias: Tensor | None) -> Tensor:
    """The outputs of a matrix, plus `bias`."""
    out = functional.linear(x.float(), _floats(weight, ..., x.shape[-1]))
    return (out if bias is None else out + bias).to(x.dtype)


@Operation
def wna16_grouped_linear(x: Tensor, weight: GroupWeight, counts: Tensor) -> Tensor:
    """The same for each expert's rows of `x`. Any later rows get junk."""
    out = x.new_empty(len(x), weight.rows, dtype=torch.float32)
    width = x.shape[1]
    outside_graph(multiply_by_expert, x.float(), lambda e: _floats(weight, e, width), counts, out)
    return out.to(x.dtype)


def _floats(weight: GroupWeight, which: Any, inputs: int) -> Tensor:
    def spread(values: Tensor) -> Tensor:
        return by_column(values[which].float(), weight.group, weight.columns)

    codes = weight.codes[which]
    codes = unpacked(codes) if weight.bits == 4 else codes.float()
    zeros = 2.0 ** (weight.bits - 1) if weight.zeros is None else spread(weight.zeros)
    matrix: Tensor = (codes - zeros) * spread(weight.scales)
    if weight.order is None:
        return matrix
    return matrix.new_zeros(weight.rows, inputs).index_add_(1, weight.order[which], matrix)
