"""Gathered caches with windows or rates, bundled so that vLLM's planner sees one size of page.

Their sizes per token differ a thousandfold. The planner would even that out with blocks of tens of
thousands of tokens, and a prefix hit would need a whole one. So all of a pipeline stage's caches
with the same window are one layer to it, and lie side by side in that layer's pages.
"""

import math
from collections.abc import Iterable, Sequence

import attrs
import torch

from vllm_cairn.caches import CacheShape, PagedCache, PagedLayer
from vllm_cairn.errors import StartupError
from vllm_cairn.indexes import TokenIndex

# Small pages then divide it, so an operator that wants them contiguous can count in them.
_ALIGNMENT = 1 << 14


def needs_bundles(shapes: Iterable[CacheShape]) -> bool:
    return any(shape.gathered and (shape.window or shape.rate > 1) for shape in shapes)


@attrs.frozen
class Bundle:
    window: int | None
    layers: Sequence[PagedLayer]
    block_size: int
    page_bytes: int

    @property
    def stand_in(self) -> CacheShape:
        """What the planner is told, which pads it to `page_bytes`."""
        return CacheShape(1, 1, 1, torch.uint8, self.window)

    def bind(self, pages: torch.Tensor, index: TokenIndex) -> None:
        """`pages` is [blocks, bytes]."""
        start = 0
        for layer in self.layers:
            shape = layer.cache_shape
            stop = start + _bytes([shape], index.block_size)
            entries = pages[:, start:stop].view(shape.dtype)
            entries = entries.unflatten(1, (index.block_size // shape.rate, shape.heads, -1))
            keys, values = entries.tensor_split([shape.key_width], dim=3)
            layer.cache = PagedCache(keys, values, index)
            start = stop


def bundled(
    layers: Sequence[PagedLayer], stages: Sequence[Sequence[CacheShape]], least_block: int
) -> dict[int | None, Bundle]:
    """This stage's `layers` by window. Every stage has every bundle, if only an empty one."""
    shapes = [shape for stage in stages for shape in stage]
    if not all(shape.gathered and shape.causal for shape in shapes):
        raise StartupError(
            "The model has compressed or windowed sparse attention beside another kind.",
            "Cairn cannot lay such caches over each other: serve another model.",
        )
    full_block = math.lcm(least_block, *(shape.rate for shape in shapes))

    def page(window: int | None, block: int) -> int:
        return max(_bytes([s for s in stage if s.window == window], block) for stage in stages)

    def blocks(window: int | None) -> list[int]:
        step = math.lcm(*(s.rate for s in shapes if s.window == window)) if window else full_block
        return [size for size in range(step, full_block + 1, step) if full_block % size == 0]

    windows = sorted({shape.window for shape in shapes}, key=lambda window: window or 0)
    size = max(page(window, blocks(window)[0]) for window in windows)
    size += -size % _ALIGNMENT
    return {
        window: Bundle(
            window,
            # The widest elements first, so that all are aligned.
            sorted(
                (layer for layer in layers if layer.cache_shape.window == window),
                key=lambda layer: -layer.cache_shape.dtype.itemsize,
            ),
            max(block for block in blocks(window) if page(window, block) <= size),
            size,
        )
        for window in windows
    }


def _bytes(shapes: Iterable[CacheShape], block: int) -> int:
    return sum(block // shape.rate * shape.token_bytes for shape in shapes)
