"""The portable definitions of products of int8 weights and int8 activations."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation
from vllm_cairn_moe.ops import multiply_by_expert

__all__ = [
    "Int8Weight",
    "int8_embed",
    "int8_grouped_linear",
    "int8_linear",
    "mixed",
    "mixing_for",
    "pack_int8",
    "quantized",
    "rounded",
]

_WIDEST_MIXING = 64
_TINY = 1e-30  # A row of zeros has a scale too.
_ELEMENTS_AT_ONCE = 1 << 20


@attrs.frozen
class Int8Weight:
    """A matrix of `rows` outputs by `columns` inputs, or a stack of them, for inputs of `dtype`.

    An input is `mixed`, and then rounded to int8: with `input_scale` and `input_offset`, or if
    there is no such scale, with each token's own. An output is the integer sum, plus the row's
    int32 in `offsets`, times its fp32 in `scales` and the token's own scale if it has one.

    A `format` other than "plain" is a device's, which then keeps what it likes in `codes`.
    """

    codes: Any
    scales: Tensor
    rows: int
    columns: int
    dtype: torch.dtype
    mixing: int = 1
    offsets: Tensor | None = None
    input_scale: float | None = None
    input_offset: int = 0
    format: str = "plain"


def mixing_for(columns: int) -> int:
    """How many channels are `mixed` together, in a matrix with so many inputs."""
    return math.gcd(columns, _WIDEST_MIXING)


def mixed(x: Tensor, width: int) -> Tensor:
    """The Hadamard transform of each `width` channels, divided by `width`, in fp32.

    It spreads an outlier over its neighbours. Done twice, it only divides by `width`.
    """
    x, half = x.float() / width, 1
    while half < width:
        low, high = x.unflatten(-1, (-1, 2, half)).unbind(-2)
        x, half = torch.stack([low + high, low - high], -2).flatten(-3), 2 * half
    return x


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers up to 127 for each row of an fp32 `x`, and the scale that restores them."""
    scales = x.abs().amax(-1, keepdim=True).clamp(min=_TINY) / 127
    return (x / scales).round(), scales


def quantized(matrices: Tensor, mixing: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of an `Int8Weight` that stands for float `matrices`."""
    rows = matrices.flatten(0, -2)
    codes = torch.empty(rows.shape, dtype=torch.int8, device=rows.device)
    scales = torch.empty(len(rows), 1, dtype=torch.float32, device=rows.device)
    step = max(1, _ELEMENTS_AT_ONCE // rows.shape[1])
    for piece in (slice(start, start + step) for start in range(0, len(rows), step)):
        codes[piece], scales[piece] = rounded(mixed(rows[piece], mixing))
    return codes.view(matrices.shape), scales.view(matrices.shape[:-1]) * mixing


@Operation
def pack_int8(weight: Int8Weight, embeds: bool) -> Int8Weight:
    """Store a plain `weight` for the products, and for `int8_embed` too if it `embeds`."""
    return weight


@Operation
def int8_linear(x: Tensor, weight: Int8Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The outputs of a matrix, plus `bias`, as `dtype`."""
    codes, own_scales = _inputs(x, weight)
    sums = functional.linear(codes, weight.codes.float())
    out = (sums if weight.offsets is None else sums + weight.offsets) * weight.scales * own_scales
    return (out if bias is None else out + bias).to(dtype)


@Operation
def int8_grouped_linear(x: Tensor, weight: Int8Weight, counts: Tensor) -> Tensor:
    """The same for each expert's rows of `x`, with their own scales. Any later rows get junk."""
    codes, own_scales = _inputs(x, weight)
    out = codes.new_empty(len(x), weight.rows)

    def matrix_of(expert: int) -> Tensor:
        matrix: Tensor = weight.codes[expert] * weight.scales[expert, :, None]
        return matrix

    outside_graph(multiply_by_expert, codes, matrix_of, counts, out)
    return (out * own_scales).to(x.dtype)


@Operation
def int8_embed(tokens: Tensor, weight: Int8Weight) -> Tensor:
    """The rows that the int64 `tokens` name, of the float matrix that `weight` stands for."""
    rows = weight.codes[tokens] * weight.scales[tokens].unsqueeze(-1)
    return mixed(rows, weight.mixing).to(weight.dtype)


def _inputs(x: Tensor, weight: Int8Weight) -> tuple[Tensor, Tensor | float]:
    x = mixed(x, weight.mixing)
    if weight.input_scale is None:
        return rounded(x)
    return (x / weight.input_scale + weight.input_offset).round().clamp(-128, 127), 1.0
