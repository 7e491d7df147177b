"""The portable definitions of latent attention. Tensors are [tokens, heads, width].

The cache has one head. Its keys are each token's latent, and its values the token's rotary key.
"""

from __future__ import annotations

from itertools import pairwise

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.caches import PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn.ops import Weight, rms_norm, rotate
from vllm_cairn_paged.ops import cache_write

# Bounds the matrix of scores.
_QUERIES_AT_ONCE = 256


@Operation
def pack_heads(stack: Tensor) -> Weight:
    """Store [heads, rows, columns] matrices for `per_head`."""
    return Weight(stack.contiguous(), stack.shape[1], stack.shape[2], stack.dtype)


@Operation
def per_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    """Multiply each head of `x` by its own matrix."""
    out.copy_(torch.bmm(x.transpose(0, 1), weight.data.mT).transpose(0, 1))


@Operation
def latent_attention(
    query: Tensor, rotary: Tensor, cache: PagedCache, scale: float, out: Tensor
) -> None:
    """Fill `out` with each query's weighted mean of its row's latents, and padding with zeros.

    A score is `query` times a latent plus `rotary` times a rotary key. The queries may be those of
    the step's first rows only.
    """
    outside_graph(_attend_rows, query, rotary, cache, scale, out)


def _attend_rows(
    query: Tensor, rotary: Tensor, cache: PagedCache, scale: float, out: Tensor
) -> None:
    index, queries = cache.index, torch.cat([query, rotary], dim=-1)
    for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
        if start >= len(query):
            break
        if length := index.host_lengths[row]:
            latents, keys = read_cache(cache, row, 0, length)
            both = torch.cat([latents, keys], dim=-1)
            out[start:stop] = span_attention.portable(
                queries[start:stop], both, latents, scale, True
            )[0]
        else:
            out[start:stop] = 0


def read_cache(cache: PagedCache, row: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The latents and rotary keys of a row's positions `start` to `stop`."""
    size = cache.index.block_size
    blocks = cache.index.blocks[row, start // size : -(-stop // size)].long()
    span = slice(start % size, start % size + stop - start)
    return cache.keys[blocks].flatten(0, 1)[span], cache.values[blocks].flatten(0, 1)[span]


@Operation
def span_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Attention over the keys given, and the fp32 log of each softmax's denominator.

    If it is `causal`, the queries are those of the last keys.
    """
    keys, values = key.float().permute(1, 2, 0), value.float().transpose(0, 1)
    places = torch.arange(len(key), device=key.device)
    results, sums = [], []
    for first in range(0, len(query), _QUERIES_AT_ONCE):
        scores = query[first : first + _QUERIES_AT_ONCE].float().transpose(0, 1) @ keys * scale
        if causal:
            own = places[len(key) - len(query) + first :][:_QUERIES_AT_ONCE]
            scores = scores.masked_fill(places > own[:, None], -torch.inf)
        results.append((scores.softmax(-1) @ values).transpose(0, 1))
        sums.append(scores.logsumexp(-1).T)
    return torch.cat(results).to(query.dtype), torch.cat(sums)


@attrs.frozen
class Projections:
    """All that lies between a hidden state and its absorbed query, for a device to fuse.

    The matrices are [outputs, inputs]. `key_up` is [heads, width without rotation, latent width].
    `angles` is as for `rotate`, with adjacent pairs. Any other `format` is a device's own.
    """

    query_down: Tensor
    query_scale: Tensor
    query_up: Tensor
    latent_down: Tensor
    latent_scale: Tensor
    key_up: Tensor
    angles: Tensor
    epsilon: float
    format: str = "plain"


@Composite
def fuse_projections(projections: Projections) -> Projections | None:
    """`projections` as a kernel of `preprocess` wants them, or None if no kernel takes them."""
    return None


@Operation
def preprocess(
    hidden: Tensor, positions: Tensor, projections: Projections, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    """Cache each token's latent and rotary key, and return the queries for `latent_attention`.

    What is rotated comes out as `unpaired` leaves it.
    """
    p, (heads, plain, rank) = projections, projections.key_up.shape
    narrow = rms_norm(functional.linear(hidden, p.query_down), p.query_scale, p.epsilon)
    query = functional.linear(narrow, p.query_up).unflatten(1, (heads, -1))
    compressed = functional.linear(hidden, p.latent_down)[:, None]
    rotary, key = (
        unpaired(rotate(x, positions, p.angles, True))
        for x in (query[..., plain:], compressed[..., rank:])
    )
    cache_write(rms_norm(compressed[..., :rank], p.latent_scale, p.epsilon), key, cache)
    return torch.bmm(query[..., :plain].transpose(0, 1), p.key_up).transpose(0, 1), rotary


def unpaired(x: Tensor) -> Tensor:
    """The even channels, and then the odd ones."""
    return torch.unflatten(x, -1, (-1, 2)).transpose(-1, -2).flatten(-2)
