"""Paged caches: what a layer declares, and how a device stores it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs
import torch

if TYPE_CHECKING:
    from vllm_cairn.indexes import PageIndex


@attrs.frozen
class CacheShape:
    """What a layer keeps per token: for each of `heads`, a key and a value.

    With a `window`, the layer reads only that many of the latest tokens, and the scheduler may
    free the blocks before them. Unless it is `causal`, all the tokens of a row see what its last
    one does. Such a layer attends by `PageIndex.attend_short`, in steps of equally long rows.

    Unless it is `lasting`, it holds only the current step, and only until the next layer runs.
    Rows must then be whole prompts.

    If it is `gathered`, each token picks the entries that it reads. An entry is then contiguous,
    the index is a `TokenIndex`, and only the last of every `rate` tokens need leave an entry.
    """

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window: int | None = None
    causal: bool = True
    lasting: bool = True
    gathered: bool = False
    rate: int = 1

    @property
    def token_bytes(self) -> int:
        """Those of one entry."""
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


@attrs.frozen
class CacheLayout:
    """How a device wants a cache in memory.

    `block_size` is the tokens per kernel block, and divides the scheduler's block size. The two
    orders name a block's dimensions, outermost first: t(oken), h(ead) and w(idth). With `apart`,
    all keys are contiguous and so are all values; otherwise each block's values follow its keys.
    """

    block_size: int
    key_order: str = "thw"
    value_order: str = "thw"
    apart: bool = False


@attrs.frozen
class PagedCache:
    """One layer's keys and values, seen as [blocks, tokens, heads, width] whatever the layout."""

    keys: torch.Tensor
    values: torch.Tensor
    index: PageIndex

    def held(self, row: int, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values from `start` to `stop` of what this rank holds of a row."""
        size = self.index.block_size
        blocks = self.index.blocks[row, start // size : -(-stop // size)].long()
        span = slice(start % size, start % size + stop - start)
        return self.keys[blocks].flatten(0, 1)[span], self.values[blocks].flatten(0, 1)[span]


class PagedLayer:
    """Gives a module of the model a paged cache."""

    cache_shape: CacheShape
    """The cache that this layer needs. Set it in the constructor."""

    cache: PagedCache
    """That cache, which core sets before the first step."""


def contiguous_pieces(
    cache: torch.Tensor, *places: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The memory of `cache` as contiguous rows, and those that make up `cache[places]`.

    Some devices copy all of a tensor that is not contiguous in order to index it. The `places` are
    int64, and what each selects must be contiguous.
    """
    if len(places) == 1 and cache.is_contiguous():
        return cache, places[0]
    strides, whole = cache.stride()[: len(places)], math.prod(cache.shape[len(places) :])
    size = math.gcd(whole, *strides)
    last = sum((count - 1) * stride for count, stride in zip(cache.shape, strides, strict=False))
    numbers = torch.arange(whole // size, device=cache.device)
    for place, stride in zip(places, strides, strict=True):
        numbers = numbers + place[..., None] * (stride // size)
    return cache.as_strided(((last + whole) // size, size), (size, 1)), numbers


def lay_out_pages(
    pages: torch.Tensor, shape: CacheShape, layout: CacheLayout, block_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values over `pages`, which is [scheduler blocks, bytes]."""
    blocks = len(pages) * block_size // layout.block_size
    sizes = [layout.block_size * shape.heads * w for w in (shape.key_width, shape.value_width)]
    elements = pages.view(shape.dtype).flatten()
    assert len(elements) == blocks * sum(sizes), "the pages are of another size"
    if layout.apart:
        keys, values = elements.split([blocks * size for size in sizes])
    else:
        keys, values = elements.view(blocks, -1).split(sizes, dim=1)

    def arrange(part: torch.Tensor, order: str, width: int) -> torch.Tensor:
        extent = {"t": layout.block_size, "h": shape.heads, "w": width}
        stored = [extent[name] for name in order]
        return part.view(blocks, *stored).permute(0, *(1 + order.index(name) for name in "thw"))

    return (
        arrange(keys, layout.key_order, shape.key_width),
        arrange(values, layout.value_order, shape.value_width),
    )
