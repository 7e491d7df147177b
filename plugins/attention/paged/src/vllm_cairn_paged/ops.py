"""The portable definitions of paged attention. Tensors are [tokens, heads, width]."""

from itertools import pairwise

import torch

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation

# Bounds the matrix of scores, which would otherwise grow with the square of a prompt.
_QUERIES_AT_ONCE = 256


@Operation
def cache_write(key: torch.Tensor, value: torch.Tensor, cache: PagedCache) -> None:
    """Store each token's key and value in its slot. Padding may go to block 0, or nowhere."""
    slots = cache.index.slots[: len(key)].long().clamp(min=0)
    place = slots // cache.index.block_size, slots % cache.index.block_size
    cache.keys[place] = key
    cache.values[place] = value


@Operation
def paged_attention(
    query: torch.Tensor, cache: PagedCache, shape: AttentionShape, out: torch.Tensor
) -> None:
    """Fill `out` with each query's attention over its row of the cache, and padding with zeros.

    Nothing outside a row's length or window may affect the result: it can hold anything.
    """
    outside_graph(_attend_rows, query, cache, shape, out)


def _attend_rows(
    query: torch.Tensor, cache: PagedCache, shape: AttentionShape, out: torch.Tensor
) -> None:
    index = cache.index
    for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
        length = index.host_lengths[row]
        if length == 0:
            out[start:stop] = 0
            continue
        for first in range(start, stop, _QUERIES_AT_ONCE):
            last = min(first + _QUERIES_AT_ONCE, stop)
            out[first:last] = _attend(query[first:last], length - (stop - last), row, cache, shape)


def _attend(
    query: torch.Tensor, end: int, row: int, cache: PagedCache, shape: AttentionShape
) -> torch.Tensor:
    """Attention for consecutive queries, the last of which is at position `end` - 1."""
    window = shape.window or end
    begin = end - len(query)
    seen = torch.arange(max(0, begin + 1 - window), end, device=query.device)
    size = cache.index.block_size
    place = cache.index.blocks[row, seen // size].long(), seen % size

    grouped = query.float().unflatten(1, (shape.kv_heads, -1))
    scores = torch.einsum("qhgw,khw->hgqk", grouped, cache.keys[place].float()) * shape.scale
    if shape.soft_cap:
        scores = shape.soft_cap * torch.tanh(scores / shape.soft_cap)
    distance = torch.arange(begin, end, device=query.device)[:, None] - seen
    weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(dim=-1)
    return torch.einsum("hgqk,khw->qhgw", weights, cache.values[place].float()).flatten(1, 2)
