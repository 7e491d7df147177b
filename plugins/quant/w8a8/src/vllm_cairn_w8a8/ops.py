"""The portable definitions of products of int8 weights and int8 activations."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn import deferred
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn.ops import act_and_mul, add_rms_norm, rms_norm
from vllm_cairn_moe.ops import multiply_by_expert

__all__ = [
    "Inputs",
    "Int8Weight",
    "codes_of",
    "grouped_product",
    "int8_embed",
    "int8_grouped_linear",
    "int8_linear",
    "mixed",
    "mixing_for",
    "pack_int8",
    "prepared",
    "product",
    "quantized",
    "round_gate",
    "round_inputs",
    "round_norm",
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
    mixer = mixed(torch.eye(mixing, device=rows.device), mixing)  # One product is the fastest.
    for piece in (slice(start, start + step) for start in range(0, len(rows), step)):
        blocks = rows[piece].float().reshape(-1, mixing)
        codes[piece], scales[piece] = rounded((blocks @ mixer).view(-1, rows.shape[1]))
    return codes.view(matrices.shape), scales.view(matrices.shape[:-1]) * mixing


@Operation
def pack_int8(weight: Int8Weight, embeds: bool) -> Int8Weight:
    """Store a plain `weight` for the products, and for `int8_embed` too if it `embeds`."""
    return weight


@Operation
def int8_linear(x: Tensor, weight: Int8Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The outputs of a matrix, plus `bias`, as `dtype`."""
    codes, own_scales = codes_of(x, weight)
    sums = functional.linear(codes, weight.codes.float())
    out = (sums if weight.offsets is None else sums + weight.offsets) * weight.scales * own_scales
    return (out if bias is None else out + bias).to(dtype)


@Operation
def int8_grouped_linear(x: Tensor, weight: Int8Weight, counts: Tensor) -> Tensor:
    """The same for each expert's rows of `x`, with their own scales. Any later rows get junk."""
    codes, own_scales = codes_of(x, weight)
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


Inputs = Any
"""Floats, or the int8 codes and any fp32 scales by token that a kernel has made of them.

A device that has kernels for the next operations takes such a pair in its products.
"""


@Composite
def round_inputs(x: Tensor, weight: Int8Weight, counts: Tensor | None) -> Inputs:
    """`x` for a product with `weight`. With experts' `counts`, any later rows get junk."""
    return x


@Composite
def round_gate(x: Tensor, weight: Int8Weight, counts: Tensor | None) -> Inputs:
    """The same for the SiLU gate of `x`."""
    return act_and_mul(x, "silu")


@Composite
def round_norm(
    x: Tensor, residual: Tensor | None, scale: Tensor | None, epsilon: float, weight: Int8Weight
) -> tuple[Inputs, Tensor | None]:
    """The same for the `rms_norm` of `x` plus any `residual`, and then that sum."""
    if residual is None:
        return rms_norm(x, scale, epsilon), None
    return add_rms_norm(x, residual, scale, epsilon)


def product(x: Tensor, weight: Int8Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`int8_linear`, whose rounding a device may fuse with a norm or a gate that was put off."""
    return int8_linear(prepared(x, weight, None), weight, bias, dtype)


def grouped_product(x: Tensor, weight: Int8Weight, counts: Tensor) -> Tensor:
    """The same for `int8_grouped_linear`."""
    return int8_grouped_linear(prepared(x, weight, counts), weight, counts)


def prepared(x: Tensor, weight: Any, counts: Tensor | None) -> Inputs:
    """`x` for a product with an `Int8Weight`, or with another whose inputs are rounded alike."""
    if weight.format == "plain":
        return deferred.settled(x)
    work, total = deferred.pending(x), None
    if work is None or x.shape[:-1] != work.x.shape[:-1]:
        return round_inputs(deferred.settled(x), weight, counts)
    if work.is_gate:
        made = round_gate(work.x, weight, counts)
    else:
        made, total = round_norm(work.x, work.residual, work.scale, work.epsilon, weight)
    work.take(total, made if isinstance(made, Tensor) else None)
    return made


def codes_of(x: Tensor, weight: Int8Weight) -> tuple[Tensor, Tensor | float]:
    """The whole numbers that `weight` multiplies for `x`, in fp32, and each token's own scale."""
    x = mixed(x, weight.mixing)
    if weight.input_scale is None:
        return rounded(x)
    return (x / weight.input_scale + weight.input_offset).round().clamp(-128, 127), 1.0
