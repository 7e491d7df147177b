"""The portable definitions of paged attention. Tensors are [tokens, heads, width]."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn_paged.coding import CacheOperation

__all__ = ["attention_by_runs", "attention_with_lse", "cache_write", "paged_attention"]

# These bound the scores and the gathered keys, for which no rehearsal leaves room.
_QUERIES_AT_ONCE = 256
_ELEMENTS_AT_ONCE = 1 << 24


@CacheOperation
def cache_write(key: Tensor, value: Tensor, cache: PagedCache) -> None:
    """Store each token's key and value in its slot. Padding may go to block 0, or nowhere."""
    slots = cache.index.slots[: len(key)].long().clamp(min=0)
    place = slots // cache.index.block_size, slots % cache.index.block_size
    cache.keys[place] = key
    cache.values[place] = value


@CacheOperation
def paged_attention(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    """Fill `out` with each query's attention over its row of the cache.

    The queries may be those of the step's first rows only, and may have more heads than `shape`.
    `lse` is fp32 [tokens, heads], for the log of each softmax's denominator. Both mean nothing for
    a row of length 0, but padding's `out` is finite. Nothing outside a row's length or window may
    affect the result: it can hold anything. Of the variants, `shape` may have slopes and a chunk.
    """
    if others := shape.variants - {"alibi_slopes", "chunk"}:
        raise NotImplementedError(f"paged_attention has no {' or '.join(sorted(others))}")
    outside_graph(_attend_rows, cache, shape, query, out, lse)


def _attend_rows(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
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
            out[own], sums = _attend(query[own], length - (stop - own.stop), row, cache, shape)
            if lse is not None:
                lse[own] = sums


def _attend(
    query: Tensor, end: int, row: int, cache: PagedCache, shape: AttentionShape
) -> tuple[Tensor, Tensor]:
    """The results and lses of consecutive queries, the last of which is at `end` - 1."""
    length, size = cache.index.host_lengths[row], cache.index.block_size
    begin, window = end - len(query), shape.window
    first = max(0, begin + 1 - window) if window else 0
    stop = end if shape.causal else min(length, end - 1 + window) if window else length
    grouped = query.float().unflatten(1, (shape.kv_heads, -1))

    def over(seen: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = cache.at(cache.index.blocks[row, seen // size].long(), seen % size)
        scores = torch.einsum("qhgw,khw->hgqk", grouped, keys.float()) * shape.scale
        if shape.soft_cap:
            scores = shape.soft_cap * torch.tanh(scores / shape.soft_cap)
        if shape.causal or window:
            positions = torch.arange(begin, end, device=query.device)[:, None]
            distance = positions - seen
            if shape.alibi_slopes:
                slopes = torch.tensor(shape.alibi_slopes, device=query.device)
                scores = scores - slopes.view(shape.kv_heads, -1, 1, 1) * distance
            if shape.chunk:
                scores = scores.masked_fill(distance > positions % shape.chunk, -1e30)
            # Finite, because a query may see nothing of a span.
            hidden = distance.abs() >= (window or length)
            scores = scores.masked_fill(hidden | (distance < 0) if shape.causal else hidden, -1e30)
        result = torch.einsum("hgqk,khw->qhgw", scores.softmax(dim=-1), values.float())
        return result.flatten(1, 2), scores.logsumexp(-1).flatten(0, 1).T

    for_each_key = max(len(query) * query.shape[1], shape.kv_heads * shape.key_width)
    keys = torch.arange(first, stop, device=query.device)
    spans = map(over, keys.split(max(1, _ELEMENTS_AT_ONCE // for_each_key)))
    result, lse = next(spans)
    for more, more_lse in spans:
        result = result.lerp(more, (more_lse - lse).sigmoid()[..., None])
        lse = torch.logaddexp(lse, more_lse)
    return result, lse


@Operation
def attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Attention over the keys given, and the fp32 log of each softmax's denominator.

    If it is `causal`, the queries are those of the last keys.
    """
    keys, values = key.float().permute(1, 2, 0), value.float().transpose(0, 1)
    places, (_, heads, _) = torch.arange(len(key), device=key.device), query.shape
    step = min(max(1, _ELEMENTS_AT_ONCE // (heads * len(key))), _QUERIES_AT_ONCE)
    results, sums = [], []
    for first in range(0, len(query), step):
        # The heads that share keys are rows of one product, so no key is repeated.
        own = query[first : first + step].float().transpose(0, 1)
        scores = own.reshape(len(keys), -1, own.shape[2]) @ keys * scale
        scores = scores.view(heads, -1, len(key))
        if causal:
            latest = places[len(key) - len(query) + first :][:step]
            scores = scores.masked_fill(places > latest[:, None], -torch.inf)
        shares = scores.softmax(-1).view(len(keys), -1, len(key))
        results.append((shares @ values).view(heads, -1, values.shape[2]).transpose(0, 1))
        sums.append(scores.logsumexp(-1).T)
    return torch.cat(results).to(query.dtype), torch.cat(sums)


@Composite
def attention_by_runs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    causal: bool,
    runs: Sequence[tuple[int, int]],
) -> tuple[Tensor, Tensor]:
    """`attention_with_lse` for each of the `runs`, which has the next so many queries and keys."""
    queries, keys = map(list, zip(*runs, strict=True))
    parts = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    results = [attention_with_lse(*each, scale, causal) for each in parts]
    if len(results) == 1:
        return results[0]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])
