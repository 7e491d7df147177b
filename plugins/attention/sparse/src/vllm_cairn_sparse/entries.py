"""Caches of vectors that each token gathers from."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor, nn

from vllm_cairn.caches import PagedCache, PagedLayer, contiguous_pieces
from vllm_cairn.kernels import Operation
from vllm_cairn_sparse.caches import SparseCache, TokenIndex

__all__ = ["Entries", "compress_ratio_of", "gather", "index_of", "store_entries"]


class Entries(nn.Module, PagedLayer):
    """A module with a `SparseCache` of vectors of `width`. The other arguments are that spec's."""

    cache_shape: SparseCache

    def __init__(
        self, width: int, window: int | None = None, compress_ratio: int = 1, causal: bool = True
    ) -> None:
        super().__init__()
        dtype = torch.get_default_dtype()
        self.cache_shape = SparseCache(1, width, 0, dtype, window, causal, compress_ratio)

    def keep(self, x: Tensor) -> None:
        """Of this rank's [tokens, 1, width], keep those of the tokens that complete an entry."""
        (joined,) = self.cache.index.joined(x)
        store_entries(joined, self.cache)


def index_of(cache: PagedCache) -> TokenIndex:
    return cast(TokenIndex, cache.index)


def compress_ratio_of(cache: PagedCache) -> int:
    return cache.index.block_size // cache.keys.shape[1]


@Operation
def store_entries(x: Tensor, cache: PagedCache) -> None:
    """Store the vector of each token that completes an entry. Others may go to block 0."""
    rate, each = compress_ratio_of(cache), cache.keys.shape[1]
    slots = cache.index.slots[: len(x)].long()
    places = slots // rate * ((slots >= 0) & (slots % rate == rate - 1))
    pieces, numbers = contiguous_pieces(cache.keys, places // each, places % each)
    pieces[numbers] = x.reshape(*numbers.shape, -1)


def gather(pages: Tensor, index: TokenIndex, rows: Tensor, numbers: Tensor) -> Tensor:
    """The fp32 entries that [tokens, count] `numbers` name in `rows`. Negative ones give zeros."""
    each, places = pages.shape[1], numbers.long().clamp(min=0)
    # Ascend leaves indices that need broadcasting to a slower unit.
    blocks = index.blocks[rows.long()[:, None].expand_as(places), places // each].long()
    pieces, found = contiguous_pieces(pages, blocks, places % each)
    return pieces[found].flatten(2).float().masked_fill(numbers[..., None] < 0, 0)
