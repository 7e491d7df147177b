"""The portable definitions of paged attention. Tensors are [tokens, heads, width]."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation

# Bounds the matrix of scores, which would otherwise grow with the square of a prompt.
_QUERIES_AT_ONCE = 256


@Operation
def cache_write(key: Tensor, value: Tensor, cache: PagedCache) -> None:
    """Store each token's key and value in its slot. Padding may go to block 0, or nowhere."""
    slots = cache.index.slots[: len(key)].long().clamp(min=0)
    place = slots // cache.index.block_size, slots % cache.index.block_size
    cache.keys[place] = key
    cache.values[place] = value


@Operation
def paged_attention(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, mass: Tensor | None
) -> None:
    """Fill `out` with each query's attention over its row of the cache.

    The queries may be those of the step's first rows only, and may have more heads than `shape`.
    `mass` is fp32 [tokens, heads], for the log of each softmax's denominator. Both mean nothing for
    a row of length 0, but padding's `out` is finite. Nothing outside a row's length or window may
    affect the result: it can hold anything.
    """
    outside_graph(_attend_rows, cache, shape, query, out, mass)


def _attend_rows(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, mass: Tensor | None
) -> None:
    index = cache.index
    for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
        if start >= len(query):
            break
        length = index.host_lengths[row]
        if length == 0:
            out[start:stop] = 0
            continue
        for first in range(start, stop, _QUERIES_AT_ONCE):
            own = slice(first, min(first + _QUERIES_AT_ONCE, stop))
            end = length - (stop - own.stop) * shape.causal
            out[own], scores = _attend(query[own], end, row, cache, shape)
            if mass is not None:
                mass[own] = scores.logsumexp(-1).flatten(0, 1).T


def _attend(
    query: Tensor, end: int, row: int, cache: PagedCache, shape: AttentionShape
) -> tuple[Tensor, Tensor]:
    """The results and scores of consecutive queries, the last of which sees `end` keys."""
    window = shape.window or end
    begin = end - len(query)
    seen = torch.arange(max(0, begin + 1 - window), end, device=query.device)
    size = cache.index.block_size
    place = cache.index.blocks[row, seen // size].long(), seen % size

    grouped = query.float().unflatten(1, (shape.kv_heads, -1))
    scores = torch.einsum("qhgw,khw->hgqk", grouped, cache.keys[place].float()) * shape.scale
    if shape.soft_cap:
        scores = shape.soft_cap * torch.tanh(scores / shape.soft_cap)
    if shape.causal:
        distance = torch.arange(begin, end, device=query.device)[:, None] - seen
        scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
    result = torch.einsum("hgqk,khw->qhgw", scores.softmax(dim=-1), cache.values[place].float())
    return result.flatten(1, 2), scores


@Operation
def span_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Attention over the keys given, and the fp32 log of each softmax's denominator.

    If it is `causal`, the queries are those of the last keys.
    """
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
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
