"""A small cache and rows over it, for examples and tests of operations."""

from collections.abc import Sequence

from vllm_cairn.caches import CacheShape, PagedCache, lay_out_pages
from vllm_cairn.checks import row_over
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch

__all__ = ["BLOCK", "DECODE", "Spans", "empty_cache", "step_over"]

BLOCK = 128

Spans = Sequence[tuple[int, int]]
"""Each of three rows' first position and token count."""

DECODE: Spans = (200, 1), (0, 1), (127, 1)

_OWNED = (5, 2), (1, 6), (4, 3)


def empty_cache(
    device: Device, shape: CacheShape, index_class: type[PageIndex] = PageIndex, ratio: int = 1
) -> PagedCache:
    """A cache with the blocks that `step_over` uses, and an entry for every `ratio` tokens."""
    entries = BLOCK // ratio
    layout = device.cache_layout(shape, entries)
    pages = device.allocate(7 * entries * shape.token_bytes).view(7, -1)
    index = index_class(device, 0, BLOCK, layout.block_size * ratio)
    return PagedCache(*lay_out_pages(pages, shape, layout, entries), index)


def step_over(cache: PagedCache, spans: Spans) -> Batch:
    """Index these rows, and one of padding."""
    rows = (row_over(blocks, *span) for blocks, span in zip(_OWNED, spans, strict=True))
    cache.index.update(view := Batch(tuple(rows)).padded([1]))
    return view
