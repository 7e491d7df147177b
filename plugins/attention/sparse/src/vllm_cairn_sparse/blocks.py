"""Attention by heads over the blocks of tokens that an indexer selects for each KV head.

A token's blocks, in order, are a short context of their own. So it is plain paged attention, in
which each token is a row, and every kernel and every form of cache for that serves it.
"""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from vllm_cairn import StartupError
from vllm_cairn.attention import AttentionShape, as_attention
from vllm_cairn.indexes import PageIndex
from vllm_cairn_paged.coding import CodableLayer
from vllm_cairn_paged.ops import cache_write, paged_attention
from vllm_cairn_sparse.caches import BlockCache, TokenIndex
from vllm_cairn_sparse.entries import Entries, index_of
from vllm_cairn_sparse.ops import select_blocks

__all__ = ["BlockAttention"]

_ROWS_AT_ONCE = 4096  # As many as any kernel takes.


class BlockAttention(nn.Module):
    """Each token attends to `count` blocks of `size` tokens: its own, and the best before it.

    `first_head` is the number of this rank's first KV head among those of all ranks.
    """

    def __init__(
        self, shape: AttentionShape, index_width: int, size: int, count: int, first_head: int
    ) -> None:
        super().__init__()
        if get_current_vllm_config().parallel_config.decode_context_parallel_size > 1:
            raise StartupError(
                "The model attends to selected blocks, so its cache cannot be shared out.",
                "The nearest that works is --decode-context-parallel-size 1.",
            )
        self._size, self._count = size, count
        self._shape = attrs.evolve(shape, heads=shape.heads // shape.kv_heads, kv_heads=1)
        self.index_keys = Entries(index_width, content="index keys")
        # A row has one table for all the heads of a cache, so each head has its own cache.
        numbers = range(first_head, first_head + shape.kv_heads)
        self.kv_heads: Any = nn.ModuleList(_Head(shape, size, n) for n in numbers)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, index_query: Tensor, index_key: Tensor
    ) -> Tensor:
        """All are [tokens, heads, width]. The indexer has a query for each KV head, and one key."""
        self.index_keys.keep(index_key)
        key, value = self.index_keys.cache.index.joined(key, value)
        for number, head in enumerate(self.kv_heads):
            cache_write(key[:, number : number + 1], value[:, number : number + 1], head.cache)
        shape = self._shape
        out = query.new_empty(len(self.kv_heads), len(query), shape.heads, shape.value_width)
        as_attention(self._attend, query.unflatten(1, (-1, shape.heads)), index_query, out)
        return out.transpose(0, 1).flatten(1, 2)

    def _attend(self, query: Tensor, index_query: Tensor, out: Tensor) -> None:
        tokens, keys = len(query), self.index_keys.cache
        chosen = query.new_empty(len(self.kv_heads), tokens, self._count, dtype=torch.int32)
        select_blocks(index_query, keys, self._size, chosen)
        for first in range(0, tokens, _ROWS_AT_ONCE):
            own = slice(first, min(first + _ROWS_AT_ONCE, tokens))
            for number, head in enumerate(self.kv_heads):
                rows = _TokenRows(index_of(keys), own, head.cache.index, self._size, chosen[number])
                cache = attrs.evolve(head.cache, index=rows)
                paged_attention(cache, self._shape, query[own, number], out[number, own], None)


class _Head(nn.Module, CodableLayer):
    content = "heads"

    def __init__(self, shape: AttentionShape, size: int, number: int) -> None:
        super().__init__()
        self._number = number
        self.cache_shape = BlockCache(
            1, shape.key_width, shape.value_width, shape.dtype, selected_block=size
        )

    def transfer_name(self, name: str) -> str:
        return f"{name.rpartition('.')[0]}.head_{self._number}"


class _TokenRows(PageIndex):
    """Some of a step's tokens, each as a row that has only its `chosen` blocks of `pages`."""

    def __init__(
        self, tokens: TokenIndex, own: slice, pages: PageIndex, size: int, chosen: Tensor
    ) -> None:
        parts, rest = divmod(size, pages.block_size)
        if rest:
            raise StartupError(
                f"The model selects blocks of {size} tokens, but its quantized cache is read in "
                f"blocks of {pages.block_size}.",
                f"Start with --block-size {size}, or with a cache in floats.",
            )
        self._tokens, self._own, self._size, self._count = tokens, own, size, chosen.shape[1]
        self.view, self.block_size, self.longest_row = pages.view, pages.block_size, 1
        self.host_query_starts = list(range(own.stop - own.start + 1))
        edges = len(self.host_query_starts)
        numbers = torch.arange(max(edges, parts), dtype=torch.int32, device=chosen.device)
        self.query_starts, self.lengths = numbers[:edges], self._kept(tokens.seen[own])

        width = pages.blocks.shape[1]
        columns = (chosen[own, :, None] * parts + numbers[:parts]).flatten(1).clamp(0, width - 1)
        places = (columns + tokens.rows[own, None] * width).flatten()
        self.blocks = pages.blocks.flatten().index_select(0, places).view(columns.shape)

    @property
    def host_lengths(self) -> list[int]:  # type: ignore[override]
        """A graph keeps this object, and asks it again at each replay."""
        lengths: list[int] = self._kept(self._tokens.host_seen[self._own]).tolist()
        return lengths

    def _kept(self, seen: Any) -> Any:
        """Only whole blocks are left out."""
        beyond = (seen - 1 - (self._count - 1) * self._size).clip(min=0)
        return seen - beyond // self._size * self._size
