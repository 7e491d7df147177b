"""The portable definitions of what only DeepSeek V4 has.

The residual is several streams, as [tokens, streams, width].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.attention import as_attention
from vllm_cairn.caches import PagedCache
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn.ops import Weight, linear, rms_norm, rope
from vllm_cairn_moe.ops import clipped_gate
from vllm_cairn_sparse.entries import compress_ratio_of, gather, index_of, store_entries
from vllm_cairn_sparse.ops import Source
from vllm_cairn_sparse.runs import attend

__all__ = [
    "Finish",
    "Mixing",
    "Norm",
    "attend_entries",
    "compress_entries",
    "enter_streams",
    "finish_heads",
    "keep_entries",
    "limited_gate",
    "limited_gate_of_experts",
    "pool_states",
    "read_streams",
    "stream_weights",
    "turn_ends",
    "weigh_streams",
    "write_streams",
]


@attrs.frozen
class Norm:
    """An RMS norm. A quantizer's smoothing may have given it a `bias`."""

    scale: Tensor
    epsilon: float
    bias: Tensor | None = None

    @classmethod
    def of(cls, layer: Any) -> Norm:
        """That of vLLM's `RMSNorm`."""
        return cls(layer.weight, layer.variance_epsilon, getattr(layer, "bias", None))

    def __call__(self, x: Tensor) -> Tensor:
        normed = rms_norm(x, self.scale, self.epsilon)
        return normed if self.bias is None else (normed + self.bias).to(x.dtype)


@attrs.frozen
class Finish:
    """What is done to each query and entry: a `norm`, and then `turn_ends`."""

    norm: Norm
    positions: Tensor
    angles: Tensor


@attrs.frozen
class Mixing:
    """What turns a projection of the streams into weights. The tensors are fp32."""

    scales: Tensor
    biases: Tensor
    rounds: int
    norm_epsilon: float
    epsilon: float


@Operation
def stream_weights(streams: Tensor, projected: Tensor, mixing: Mixing) -> Tensor:
    """fp32 weights, from a projection of the streams as they are, without their RMS norm.

    For n streams, n weights read them. Unless that is all, n more write to them, and n * n carry
    each into each: `rounds` of Sinkhorn's scaling make those sum to 1 both ways.
    """
    count, epsilon = streams.shape[1], mixing.epsilon
    mean_square = streams.float().square().mean((1, 2))[:, None]
    raw = projected * torch.rsqrt(mean_square + mixing.norm_epsilon) * mixing.scales + mixing.biases
    read = raw[:, :count].sigmoid() + epsilon
    if raw.shape[1] == count:
        return read
    carry = raw[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + epsilon
    for turn in range(2 * mixing.rounds - 1):
        carry = carry / (carry.sum(1 + turn % 2, keepdim=True) + epsilon)
    return torch.cat([read, 2 * raw[:, count : 2 * count].sigmoid(), carry.flatten(1)], dim=1)


@Composite
def weigh_streams(streams: Tensor, projection: Weight, mixing: Mixing) -> Tensor:
    """Their `stream_weights`, by an fp32 `projection`."""
    projected = linear(streams.flatten(1), projection, None, torch.float32)
    return stream_weights(streams, projected, mixing)


@Operation
def read_streams(streams: Tensor, weights: Tensor) -> Tensor:
    """Their sum, by the first of the `stream_weights`."""
    return (streams * weights[:, : streams.shape[1], None]).sum(1).to(streams.dtype)


@Composite
def enter_streams(streams: Tensor, weights: Tensor, norm: Norm) -> Tensor:
    """A sublayer's input: the `norm` of `read_streams`."""
    return norm(read_streams(streams, weights))


@Operation
def write_streams(streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
    """The next streams: a sublayer's [tokens, width] `update` and the old ones, by the rest."""
    count = streams.shape[1]
    carried: Tensor = weights[:, 2 * count :].unflatten(1, (count, count)).mT @ streams.float()
    return (carried + weights[:, count : 2 * count, None] * update[:, None]).to(streams.dtype)


@Composite
def limited_gate(x: Tensor, limit: float) -> Tensor:
    """SwiGLU, with the control at most `limit`, and the value within it either way."""
    return clipped_gate(x, limit, 1.0, 0.0)


@Composite
def limited_gate_of_experts(x: Tensor, limit: float, counts: Tensor) -> Tensor:
    """`limited_gate`. A kernel may leave the rows beyond the experts' int64 `counts` unset."""
    return limited_gate(x, limit)


@Composite
def turn_ends(x: Tensor, positions: Tensor, angles: Tensor, earlier: int, undo: bool) -> None:
    """`rope` the last channels of `x` in place, in adjacent pairs, or `undo` that.

    `angles` is fp32, and is read `earlier` places before each position, but not before the first.
    """
    cos, sin = angles[(positions - earlier).clamp(min=0)].to(x.dtype).chunk(2, dim=1)
    own, ends = torch.cat([cos, -sin if undo else sin], dim=1), x[..., -angles.shape[1] :]
    ends.copy_(rope(ends, torch.arange(len(x), device=x.device), own, True))


@Composite
def finish_heads(x: Tensor, finish: Finish) -> Tensor:
    """A finished copy of [tokens, heads, width] `x`."""
    turn_ends(x := finish.norm(x), finish.positions, finish.angles, 0, False)
    return x


@Composite
def keep_entries(x: Tensor, finish: Finish, cache: PagedCache) -> None:
    """Finish and store this rank's [tokens, 1, width]. An entry has the position of its run."""
    earlier = compress_ratio_of(cache) - 1
    turn_ends(x := finish.norm(x), finish.positions, finish.angles, earlier, False)
    store_entries(cache.index.joined(x)[0], cache)


@Composite
def attend_entries(
    sources: Sequence[Source],
    scale: float,
    sinks: Tensor,
    query: Tensor,
    positions: Tensor,
    angles: Tensor,
    out: Tensor,
) -> None:
    """Fill `out` by `attend`. The entries are values too, so their rotation is then undone."""
    attend(sources, scale, sinks, query, None, out)
    turn_ends(out, positions, angles, 0, True)


@Operation
def pool_states(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> None:
    """Fill [tokens, 1, width] `out` with the entry that each token completes, or else with zeros.

    A state is a token's values and then their scores, to which the fp32 `biases` have a row for
    each place in a run. Each channel of an entry is the mean over its run, by a softmax of scores.
    If it `overlaps`, values and scores are twice as wide: their first halves go to the next entry.
    """
    index, (rate, width) = index_of(states), biases.shape
    seen = index.seen[: len(out)]
    completes = (seen > 0) & (seen % rate == 0)
    # No more tokens than this can, and the number is the same at every replay.
    most = min(len(out), len(out) // rate + len(index.lengths))
    tokens = completes.float().topk(most).indices
    numbers = seen[tokens, None] + torch.arange(-rate * (1 + overlaps), 0, device=out.device)
    values, scores = gather(states.keys, index, index.rows[tokens], numbers).split(width, dim=2)
    scores = (scores + biases.repeat(1 + overlaps, 1)).masked_fill(numbers[..., None] < 0, -1e30)
    if overlaps:
        values, scores = (
            torch.cat([x[:, :rate, : width // 2], x[:, rate:, width // 2 :]], dim=1)
            for x in (values, scores)
        )
    pooled = (values * scores.softmax(1)).sum(1).masked_fill(~completes[tokens, None], 0)
    out.zero_().index_copy_(0, tokens, pooled[:, None].to(out.dtype))


@Composite
def compress_entries(
    states: PagedCache, biases: Tensor, overlaps: bool, finish: Finish, cache: PagedCache
) -> None:
    """`pool_states`, and then `keep_entries`."""
    pooled = states.keys.new_empty(len(finish.positions), 1, len(finish.norm.scale))
    as_attention(pool_states, states, biases, overlaps, pooled)
    keep_entries(pooled, finish, cache)
