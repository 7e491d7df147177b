"""Caches as a layer sees them: what it declares, and what it is given."""

import math
from collections.abc import Hashable
from typing import Any

import attrs
import torch

from vllm_cairn._shapes import CacheLayout, CacheShape
from vllm_cairn.indexes import PageIndex

__all__ = [
    "CacheLayout",
    "CacheShape",
    "CachedLayer",
    "PagedCache",
    "PagedLayer",
    "contiguous_pieces",
    "lay_out_pages",
]


class CachedLayer:
    """A base class that gets a module of the model, or an `Attention`, a cache of some kind."""

    cache: Any
    """What the `CacheKind` made for it. It is set before the first step, and may be replaced."""

    @property
    def cache_spec(self) -> Hashable | None:
        """What it needs, as a picklable value whose class selects the kind. None is no cache."""
        return None

    def transfer_name(self, name: str) -> str:
        """Its name in any layout of ranks. Override it if `name` counts only this rank's share."""
        return name


@attrs.frozen
class PagedCache:
    """One layer's keys and values, seen as [blocks, tokens, heads, width] whatever the layout."""

    keys: torch.Tensor
    values: torch.Tensor
    index: PageIndex

    def at(self, blocks: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copy out the keys and values at these int64 places."""
        return self.keys[blocks, offsets], self.values[blocks, offsets]

    def held(self, row: int, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Copy out the keys and values that this rank holds of a row, from `start` to `stop`."""
        size = self.index.block_size
        blocks = self.index.blocks[row, start // size : -(-stop // size)].long()
        span = slice(start % size, start % size + stop - start)
        return self.keys[blocks].flatten(0, 1)[span], self.values[blocks].flatten(0, 1)[span]


class PagedLayer(CachedLayer):
    """A `CachedLayer` that keeps keys and values for each token."""

    cache_shape: CacheShape
    """The cache that this layer needs. Set it in the constructor."""

    cache: PagedCache

    @property
    def cache_spec(self) -> Hashable | None:
        return getattr(self, "cache_shape", None)


def contiguous_pieces(
    cache: torch.Tensor, *places: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `(rows, numbers)`, such that `rows[numbers]` has the elements of `cache[places]`.

    `rows` is a contiguous view, because some devices copy all of any other tensor to index it. The
    `places` are int64, and what each selects must be contiguous.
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
    """View `pages`, which is [scheduler blocks, bytes], as a `PagedCache`'s keys and values."""
    blocks = len(pages) * block_size // layout.block_size
    sizes = [layout.block_size * shape.heads * w for w in (shape.key_width, shape.value_width)]
    elements = pages.view(shape.dtype).flatten()
    assert len(elements) == blocks * sum(sizes), "the pages are of another size"
    if layout.separate_kv:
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
