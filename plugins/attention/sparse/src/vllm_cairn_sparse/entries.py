"""Caches of vectors that each token gathers from."""

from __future__ import annotations

from typing import cast

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from vllm_cairn.caches import PagedCache, contiguous_pieces
from vllm_cairn.kernels import Composite
from vllm_cairn.ops import rope
from vllm_cairn_paged.coding import CacheOperation, CodableLayer, CodedCache, Content
from vllm_cairn_sparse.caches import SparseCache, TokenIndex

__all__ = [
    "Entries",
    "LayerNorm",
    "compress_ratio_of",
    "gather",
    "gather_from",
    "index_of",
    "keep_index_keys",
    "store_entries",
]


class Entries(nn.Module, CodableLayer):
    """A module with a `SparseCache` of vectors of `width`. The next arguments are that spec's.

    With a window it does not grow with the context, and so has no `content` for a plugin to code.
    """

    cache_shape: SparseCache

    def __init__(
        self,
        width: int,
        window: int | None = None,
        compress_ratio: int = 1,
        causal: bool = True,
        content: Content = "entries",
    ) -> None:
        super().__init__()
        self.content = None if window else content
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


@CacheOperation
def store_entries(x: Tensor, cache: PagedCache) -> None:
    """Store the vector of each token that completes an entry. Others may go to block 0."""
    rate, each = compress_ratio_of(cache), cache.keys.shape[1]
    slots = cache.index.slots[: len(x)].long()
    places = slots // rate * ((slots >= 0) & (slots % rate == rate - 1))
    pieces, numbers = contiguous_pieces(cache.keys, places // each, places % each)
    pieces[numbers] = x.reshape(*numbers.shape, -1)


@attrs.frozen
class LayerNorm:
    """It is worked out in the dtype of its tensors."""

    scale: Tensor
    bias: Tensor
    epsilon: float


@Composite
def keep_index_keys(
    x: Tensor, norm: LayerNorm, positions: Tensor, angles: Tensor, adjacent: bool, cache: PagedCache
) -> None:
    """Take the `norm` of this rank's [tokens, 1, width], and `rope` and store it."""
    wide = x.to(norm.scale.dtype)
    x = functional.layer_norm(wide, x.shape[2:], norm.scale, norm.bias, norm.epsilon).to(x.dtype)
    store_entries(cache.index.joined(rope(x, positions, angles, adjacent))[0], cache)


def gather(pages: Tensor, index: TokenIndex, rows: Tensor, numbers: Tensor) -> Tensor:
    """The fp32 entries that [tokens, count] `numbers` name in `rows`. Negative ones give zeros."""
    pieces, found = contiguous_pieces(pages, *_places(pages, index, rows, numbers))
    return _masked(pieces[found], numbers)


def gather_from(cache: PagedCache, rows: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the keys and the values of a cache in any form."""
    if isinstance(cache, CodedCache):
        keys, values = cache.at(*_places(cache.keys, index_of(cache), rows, numbers))
        return _masked(keys, numbers), _masked(values, numbers)
    where = index_of(cache), rows, numbers
    keys = gather(cache.keys, *where)
    return keys, gather(cache.values, *where) if cache.values.shape[3] else keys[..., :0]


def _places(
    pages: Tensor, index: TokenIndex, rows: Tensor, numbers: Tensor
) -> tuple[Tensor, Tensor]:
    each, places = pages.shape[1], numbers.long().clamp(min=0)
    # Ascend leaves indices that need broadcasting to a slower unit.
    blocks = index.blocks[rows.long()[:, None].expand_as(places), places // each].long()
    return blocks, places % each


def _masked(entries: Tensor, numbers: Tensor) -> Tensor:
    flat = entries.flatten(2).float()
    return flat.masked_fill(numbers[..., None] < 0, 0) if flat.shape[2] else flat
