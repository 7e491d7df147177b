"""The operations behind the layers and the sampler that core owns."""

from __future__ import annotations

from typing import Literal

import attrs
import torch
from torch.nn import functional

from vllm_cairn._sampling_ops import (
    Cutoffs,
    Penalties,
    draw_checks,
    gumbel_sample,
    highest_logits,
    mask_tokens,
    noise_keys,
    penalize,
    top_k_top_p,
)
from vllm_cairn.kernels import Composite, Operation

__all__ = [
    "Activation",
    "Cutoffs",
    "HeadNorm",
    "Penalties",
    "Rotary",
    "Weight",
    "act_and_mul",
    "add_rms_norm",
    "draw_checks",
    "embed",
    "gelu_tanh",
    "gumbel_sample",
    "highest_logits",
    "linear",
    "mask_tokens",
    "noise_keys",
    "pack_weight",
    "penalize",
    "rms_norm",
    "rope",
    "rope_pair",
    "top_k_top_p",
]

Activation = Literal["silu", "gelu_tanh"]


@attrs.frozen
class Weight:
    """A float matrix of `rows` outputs by `columns` inputs, in the format that a device likes.

    A device whose `pack_weight` gives a format other than "plain" has kernels for every use of
    that format.
    """

    data: torch.Tensor
    rows: int
    columns: int
    dtype: torch.dtype
    format: str = "plain"


@Operation
def pack_weight(matrix: torch.Tensor, embeds: bool) -> Weight:
    """Store a loaded [rows, columns] matrix for `linear`, and for `embed` too if it `embeds`."""
    rows, columns = matrix.shape
    return Weight(matrix, rows, columns, matrix.dtype)


@Operation
def linear(
    x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """`x @ weight.T + bias`, as `dtype`. `x` may be narrower than the weight's dtype."""
    return functional.linear(x.to(weight.dtype), weight.data, bias).to(dtype)


@Operation
def embed(tokens: torch.Tensor, weight: Weight) -> torch.Tensor:
    """The rows of `weight` that the int64 `tokens` name."""
    return functional.embedding(tokens, weight.data)


@Operation
def rms_norm(x: torch.Tensor, scale: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    """Divide by the root mean square of the last dimension, and multiply by `scale`."""
    return _normalize(x.float(), scale, epsilon).to(x.dtype)


@Operation
def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor | None, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `rms_norm` of `x + residual`, and that sum. A kernel may overwrite neither input."""
    total = x.float() + residual.float()
    return _normalize(total, scale, epsilon).to(x.dtype), total.to(x.dtype)


def _normalize(x: torch.Tensor, scale: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    unit = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return unit if scale is None else unit * scale.float()


@Operation
def rope(
    x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor, adjacent: bool
) -> torch.Tensor:
    """Rotary position embedding of `x`, which is [tokens, heads, width].

    Row p of `angles` holds the cosines for position p and then the sines. Channels beyond its
    width are copied. Channel i pairs with its neighbour if `adjacent`, else with i + half.
    """
    cos, sin = angles[positions].float().unsqueeze(1).chunk(2, dim=-1)
    span = angles.shape[-1]
    if adjacent:
        left, right = slice(0, span, 2), slice(1, span, 2)
    else:
        left, right = slice(0, span // 2), slice(span // 2, span)
    real, imaginary = x[..., left].float(), x[..., right].float()
    pair = real * cos - imaginary * sin, real * sin + imaginary * cos
    turned = torch.stack(pair, dim=-1 if adjacent else -2).flatten(-2).to(x.dtype)
    return torch.cat([turned, x[..., span:]], dim=-1).contiguous()


@attrs.frozen
class Rotary:
    """The last arguments of `rope`. With `axes`, column i of the angles is for axis `axes[i]`."""

    angles: torch.Tensor
    adjacent: bool
    axes: torch.Tensor | None = None

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        """Each token's angles, for positions that are [tokens], or with `axes` [axes, tokens]."""
        if self.axes is None:
            return self.angles.index_select(0, positions)
        return self.angles.gather(0, positions.T.index_select(1, self.axes))


HeadNorm = tuple[torch.Tensor, float]
"""The scale and the epsilon of an `rms_norm` of each head."""


@Composite
def rope_pair(
    query: torch.Tensor,
    key: torch.Tensor | None,
    positions: torch.Tensor,
    rotary: Rotary,
    query_norm: HeadNorm | None,
    key_norm: HeadNorm | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The `rope` of a query and of a key with heads of one width, each after its norm."""
    angles = rotary.angles
    if rotary.axes is not None:
        angles = rotary.at(positions)
        positions = torch.arange(len(angles), device=angles.device)

    def turned(x: torch.Tensor, norm: HeadNorm | None) -> torch.Tensor:
        return rope(rms_norm(x, *norm) if norm else x, positions, angles, rotary.adjacent)

    return turned(query, query_norm), None if key is None else turned(key, key_norm)


@Operation
def act_and_mul(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    """The activation of the first half of the last dimension, times the second half."""
    control, value = x.float().chunk(2, dim=-1)
    if activation == "silu":
        return (functional.silu(control) * value).to(x.dtype)
    return (functional.gelu(control, approximate="tanh") * value).to(x.dtype)


@Composite
def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    """GELU, in its approximation by tanh."""
    return functional.gelu(x, approximate="tanh")
