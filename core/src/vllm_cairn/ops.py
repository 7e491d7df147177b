"""The operations behind the layers and the sampler that core owns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import attrs
import numpy as np
import torch
from torch.nn import functional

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


# Testing against these spares a shift for each token, which not every vector unit can do.
_SINGLE_BITS = (1 << np.arange(32, dtype=np.uint32)).view(np.int32)


@Operation
def mask_tokens(
    logits: torch.Tensor,
    rows: np.ndarray,
    words: np.ndarray,
    upload: Callable[[np.ndarray], torch.Tensor],
) -> None:
    """In the int64 `rows` of fp32 `logits`, mask each token whose bit in int32 `words` is clear."""
    bits, bound = upload(words)[:, :, None] & upload(_SINGLE_BITS), upload(rows)
    barred = (bits == 0).flatten(1)[:, : logits.shape[1]]
    logits[bound] = logits[bound].masked_fill_(barred, -torch.inf)


@attrs.frozen
class Penalties:
    """On the host, a row for each row of logits that has any. `upload` is the device's."""

    places: np.ndarray
    """int64: its row of the logits, its row of the tokens, its prompt's length, and its length."""
    factors: np.ndarray
    """fp32: for repetition, frequency and presence."""
    upload: Callable[[np.ndarray], torch.Tensor] = torch.from_numpy


@Operation
def penalize(logits: torch.Tensor, tokens: torch.Tensor, penalties: Penalties) -> None:
    """Lower fp32 `logits` in place, for the tokens of the int32 texts.

    Repetition comes first and counts the prompt too. Frequency and presence count only the output.
    """
    upload, (indexes, rows, prompts, lengths) = penalties.upload, penalties.places.T

    def history(starts: np.ndarray) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """For each token from `starts` on: its row's factors, and its cell of the logits."""
        owners = upload(np.repeat(np.arange(len(starts)), lengths - starts))
        positions = upload(np.concatenate(list(map(np.arange, starts, lengths))))
        own, text = upload(np.column_stack([indexes, rows]))[owners].unbind(1)
        return upload(penalties.factors)[owners].T, (own, tokens[text, positions].long())

    # A token that occurs twice names its cell twice. Assignment then writes the same value
    # twice, which is right for repetition and presence; frequency accumulates.
    if (repeats := penalties.factors[:, 0] != 1).any():
        factors, cells = history(np.where(repeats, 0, lengths))
        seen = logits[cells]
        logits[cells] = torch.where(seen > 0, seen / factors[0], seen * factors[0])
    factors, cells = history(prompts)
    logits.index_put_(cells, -factors[1], accumulate=True)
    logits[cells] = logits[cells] - factors[2]


@attrs.frozen
class Cutoffs:
    """Each row's sampling limits. They are on the host, so that a kernel can choose by them.

    `top_k` is int64, at most the vocabulary, and the rest are fp32. 0 turns min-p and top-k off,
    and 1 turns top-p off. `upload` is the device's.
    """

    temperature: np.ndarray
    min_p: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    upload: Callable[[np.ndarray], torch.Tensor] = torch.from_numpy


@Operation
def top_k_top_p(logits: torch.Tensor, cutoffs: Cutoffs) -> None:
    """Divide fp32 `logits` by the temperature, then apply min-p, top-k and top-p, in place.

    Tokens that tie with one that is kept are kept.
    """
    logits /= cutoffs.upload(cutoffs.temperature)[:, None]
    if not (cutoffs.min_p.any() or cutoffs.top_k.any() or (cutoffs.top_p < 1).any()):
        return
    min_p, top_k, top_p = map(cutoffs.upload, (cutoffs.min_p, cutoffs.top_k, cutoffs.top_p))
    ranked = logits.sort(dim=-1, descending=True).values
    count = torch.where(top_k > 0, top_k, logits.shape[1])
    floor = torch.maximum(
        ranked[:, :1] + min_p[:, None].log(), ranked.gather(1, count[:, None] - 1)
    )
    shares = ranked.masked_fill(ranked < floor, -torch.inf).softmax(dim=-1)
    needed = (shares.cumsum(dim=-1) < top_p[:, None]).sum(dim=-1, keepdim=True)
    nucleus = ranked.gather(1, needed.clamp(max=logits.shape[1] - 1))
    floor = torch.where(top_p[:, None] < 1, torch.maximum(floor, nucleus), floor)
    logits.masked_fill_(logits < floor, -torch.inf)


@Operation
def gumbel_sample(logits: torch.Tensor, keys: torch.Tensor | None) -> torch.Tensor:
    """An int64 token for each row of fp32 `logits`: the best after Gumbel noise is added.

    The noise is a function of the token and of the row's two `keys` (int64, below 2**32), and of
    nothing else. There is none for a row whose keys are negative, or if there are no keys.
    """
    if keys is None:
        return logits.argmax(dim=-1)
    tokens = torch.arange(logits.shape[1], device=logits.device)
    bits = _scramble(_scramble((tokens + keys[:, :1]) & _LOW_32) ^ keys[:, 1:])
    # Small uniforms make the large noise, and fp32 is finest near zero: hence log1p.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    noise = -torch.log(-torch.log1p(-uniform))
    return torch.where(keys[:, :1] < 0, logits, logits + noise).argmax(dim=-1)


@Composite
def highest_logits(logits: torch.Tensor) -> torch.Tensor:
    """The highest of each row of fp32 `logits`. It is NaN if any is."""
    return logits.amax(1)


@Composite
def draw_checks(logits: torch.Tensor, tokens: torch.Tensor, highest: torch.Tensor) -> torch.Tensor:
    """[2, rows]: `highest`, and then each row's logit for its int64 token."""
    return torch.stack([highest, logits.gather(1, tokens[:, None])[:, 0]])


_LOW_32 = 0xFFFFFFFF


def _scramble(bits: torch.Tensor) -> torch.Tensor:
    """A bijection of 32-bit values. Its multipliers are below 2**31, so int64 cannot overflow."""
    bits = ((bits ^ _shifted(bits, 16)) * 0x21F0AAAD) & _LOW_32
    bits = ((bits ^ _shifted(bits, 15)) * 0x735A2D97) & _LOW_32
    return bits ^ _shifted(bits, 15)


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    """`bits >> places`, which not every vector unit can do. What remains fits fp32 exactly."""
    return (bits & -(1 << places)).float().mul(2.0**-places).long()


def noise_keys(seed: int, position: int) -> tuple[int, int]:
    """The keys of `gumbel_sample` for one position of one request."""
    return divmod(_splitmix64(_splitmix64(seed) + position), 2**32)


def _splitmix64(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB % 2**64
    return state ^ (state >> 31)
