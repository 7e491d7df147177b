"""The portable definitions of products with MXFP4 weights."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation
from vllm_cairn_moe.ops import multiply_by_expert

__all__ = ["Mxfp4", "floats", "grouped_mxfp4", "mxfp4_linear", "pack_mxfp4"]


@attrs.frozen
class Mxfp4:
    """A matrix of `rows` by `columns`, or a stack of them, in four bits, for inputs of `dtype`.

    `codes` is uint8 [..., rows, columns / 2], with the even column in the low bits. A code is a
    sign, two bits of exponent and one of mantissa. Each run of 32 columns is multiplied by
    2 ** (its byte of `scales` - 127).

    A `format` other than "plain" is a device's, which then keeps what it likes in these tensors.
    """

    codes: Any
    scales: Any
    rows: int
    columns: int
    dtype: torch.dtype
    format: str = "plain"


def floats(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 matrix that plain `codes` and `scales` stand for."""
    # Tables by a byte's value, so that it takes only a few passes over the matrix.
    byte = torch.arange(256, dtype=torch.int32, device=codes.device)
    both = torch.stack([byte & 15, byte // 16], dim=-1)  # Ascend shifts on a slower unit.
    exponent, mantissa = both // 2 & 3, both & 1
    halves = torch.where(exponent > 0, (2 + mantissa) * 2.0 ** (exponent - 1), mantissa)
    pairs, factors = torch.where(both > 7, -halves, halves), 2.0 ** (byte[:, None].float() - 128)
    values = functional.embedding(codes.int(), pairs).view(len(codes), -1, 32)
    return (values * functional.embedding(scales.int(), factors)).flatten(1)


@Operation
def pack_mxfp4(weight: Mxfp4) -> Mxfp4:
    """Store a plain `weight` for the products."""
    return weight


@Operation
def mxfp4_linear(x: Tensor, weight: Mxfp4, bias: Tensor | None) -> Tensor:
    """The outputs of a matrix, plus `bias`."""
    return functional.linear(x, floats(weight.codes, weight.scales).to(x.dtype), bias)


@Operation
def grouped_mxfp4(x: Tensor, weight: Mxfp4, counts: Tensor) -> Tensor:
    """Multiply each expert's rows of `x` by its matrix. Any later rows get junk."""
    out, dtype = x.new_empty(len(x), weight.rows), x.dtype

    def matrix_of(expert: int) -> Tensor:
        return floats(weight.codes[expert], weight.scales[expert]).to(dtype)

    outside_graph(multiply_by_expert, x, matrix_of, counts, out)
    return out
