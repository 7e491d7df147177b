"""Filled caches, for examples and tests of operations."""

from collections.abc import Sequence

from vllm_cairn.caches import CacheShape, PagedCache, lay_out_pages
from vllm_cairn.checks import noise, row_over
from vllm_cairn.device import Device
from vllm_cairn.indexes import TokenIndex
from vllm_cairn.step import Batch

__all__ = ["DECODE", "MIXED", "Spans", "filled_cache"]

Spans = Sequence[tuple[int, int]]
"""Each of three rows' first position and token count."""

DECODE: Spans = (200, 1), (0, 1), (127, 1)
MIXED: Spans = (200, 1), (0, 37), (120, 30)
_BLOCK = 128
_BLOCKS = (5, 2), (1, 6), (4, 3)


def filled_cache(
    device: Device, spans: Spans, width: int, value_width: int = 0, rate: int = 1
) -> tuple[PagedCache, int]:
    """A cache full of noise, indexed for these rows and one of padding, and their tokens."""
    shape = CacheShape(1, width, value_width, device.settings.dtype, gathered=True)
    each = _BLOCK // rate
    pages = device.allocate(7 * each * shape.token_bytes).view(7, -1)
    parts = lay_out_pages(pages, shape, device.cache_layout(shape, each), each)
    for part in parts:
        part.copy_(noise(device, *part.shape))
    rows = (row_over(blocks, *span) for blocks, span in zip(_BLOCKS, spans, strict=True))
    index, view = TokenIndex(device, 0, _BLOCK, _BLOCK), Batch(tuple(rows)).padded([1])
    index.update(view)
    return PagedCache(*parts, index), view.size
