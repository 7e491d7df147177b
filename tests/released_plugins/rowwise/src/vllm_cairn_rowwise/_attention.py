"""Attention, one request at a time. Tensors are [tokens, heads, width]."""

from itertools import pairwise

import torch
from torch import Tensor
from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn.caches import CacheShape, PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation

# Bounds the matrix of scores, which would otherwise grow with the square of a prompt.
_QUERIES_AT_ONCE = 128


class RowAttention(Attention):
    """Cairn makes one for each layer, and gives it the `cache` that it declares."""

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self.cache_shape = CacheShape(
            shape.kv_heads, shape.key_width, shape.value_width, shape.dtype, shape.window
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        row_attention(self.cache, self._shape, query, key, value, out)


@Operation
def row_attention(
    cache: PagedCache, shape: AttentionShape, query: Tensor, key: Tensor, value: Tensor, out: Tensor
) -> None:
    """Cache the step's keys and values, and fill `out` with each query's attention."""
    # Padding has slot -1. Block 0 belongs to no request, so it may take those writes.
    slots, size = cache.index.slots[: len(key)].long().clamp(min=0), cache.index.block_size
    cache.keys[slots // size, slots % size] = key
    cache.values[slots // size, slots % size] = value
    # The loops depend on lengths on the host, which a graph would freeze.
    outside_graph(_attend_rows, cache, shape, query, out)


def _attend_rows(cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor) -> None:
    index = cache.index
    for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
        length = index.host_lengths[row]
        if length == 0:  # A row of padding, whose result need only be finite.
            out[start:stop] = 0
            continue
        for first in range(start, stop, _QUERIES_AT_ONCE):
            last = min(first + _QUERIES_AT_ONCE, stop)
            positions = range(length - (stop - first), length - (stop - last))
            out[first:last] = _attend(cache, shape, row, query[first:last], positions)


def _attend(
    cache: PagedCache, shape: AttentionShape, row: int, query: Tensor, positions: range
) -> Tensor:
    window = shape.window or positions.stop
    # Blocks before the window may have gone to another request.
    oldest = max(0, positions.start + 1 - window)
    keys, values = (
        each.float().repeat_interleave(shape.heads // shape.kv_heads, dim=1)
        for each in cache.held(row, oldest, positions.stop)
    )
    scores = torch.einsum("qhw,khw->hqk", query.float(), keys) * shape.scale
    if shape.soft_cap:
        scores = shape.soft_cap * (scores / shape.soft_cap).tanh()
    seen = torch.arange(oldest, positions.stop, device=query.device)
    age = seen[-len(positions) :, None] - seen
    scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
    return torch.einsum("hqk,khw->qhw", scores.softmax(dim=-1), values)
