"""The cache kinds of a `SparseCache` and a `BlockCache`.

With windows or compression, their sizes per token differ a thousandfold. vLLM's planner would even
that out with blocks of tens of thousands of tokens, and a prefix hit would need a whole one. So all
of a pipeline stage's caches with the same window are then one layer to it, side by side in a page.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from typing import Any

import attrs

from vllm_cairn import StartupError
from vllm_cairn.cache_kinds import Allocation, Census, Page, PagedKind
from vllm_cairn.caches import CachedLayer, CacheShape, PagedCache, lay_out_pages
from vllm_cairn.indexes import PageIndex, RowIndex
from vllm_cairn.slots import filled
from vllm_cairn_sparse.caches import SparseCache, TokenIndex

# Small pages then divide it, so an operator that wants them contiguous can count in them.
_ALIGNMENT = 1 << 14


@attrs.frozen
class PackedCacheGroup:
    """The spec of such a page."""

    window: int | None


class SparseKind(PagedKind):
    transferable = False

    def page_index(
        self,
        allocation: Allocation,
        kernel_block: int | None = None,
        causal: bool = True,
        make: Any = None,
    ) -> PageIndex:
        is_sharded = self._shards > 1 and allocation.pages[0].spec.may_be_sharded
        make = _by_token(filled(PageIndex)) if is_sharded else TokenIndex
        return super().page_index(allocation, kernel_block, causal, make)

    def regions(self, spec: CacheShape, block_size: int) -> tuple[int, ...]:
        return super().regions(spec, self._tokens_in(spec, block_size))

    def fit(self, census: Census, block_size: int) -> tuple[int, int]:
        if not _needs_packing(census):
            return block_size, 0
        if self._shards > 1:
            raise StartupError(
                "The model has compressed or windowed sparse attention, so its cache cannot be "
                "shared out.",
                "The nearest that works is --decode-context-parallel-size 1.",
            )
        if census.others or not all(shape.causal for shape in chain(*census.stages)):
            raise StartupError(
                "The model has compressed or windowed sparse attention beside another kind.",
                "Cairn cannot lay such caches over each other: serve another model.",
            )
        if self.device.settings.vllm_config.scheduler_config.disable_hybrid_kv_cache_manager:
            raise StartupError(
                "Compressed caches need vLLM's hybrid cache manager.",
                "Start without --disable-hybrid-kv-cache-manager and --kv-transfer-config.",
            )
        return max(_packing(census, block_size)[0].values()), 0

    def pages(
        self, layers: Mapping[str, CachedLayer], census: Census, block_size: int
    ) -> Mapping[str, Page]:
        """Every stage has every packed page, if only an empty one."""
        if not _needs_packing(census):
            return super().pages(layers, census, block_size)
        blocks, size = _packing(census, block_size)
        # The widest elements first, so that all are aligned.
        own: list[Any] = list(layers.values())
        own.sort(key=lambda layer: -layer.cache_spec.dtype.itemsize)
        return {
            f"packed.{census.stage}.window_{window}": Page(
                PackedCacheGroup(window),
                [layer for layer in own if layer.cache_spec.window == window],
                block,
                (size,),
            )
            for window, block in blocks.items()
        }

    def bind(self, allocation: Allocation) -> RowIndex:
        if not isinstance(allocation.pages[0].spec, PackedCacheGroup):
            size = self._tokens_in(allocation.pages[0].spec, allocation.block_size)
            return super().bind(attrs.evolve(allocation, block_size=size))
        (page,), (memory,), start = allocation.pages, allocation.regions[0], 0
        index = self.page_index(allocation)
        layer: Any
        for layer in page.layers:
            shape = layer.cache_spec
            stop = start + _bytes([shape], index.block_size)
            entries = memory[:, start:stop].view(shape.dtype)
            count = index.block_size // shape.compress_ratio
            entries = entries.unflatten(1, (count, shape.heads, -1))
            keys, values = entries.tensor_split([shape.key_width], dim=3)
            layer.cache, start = PagedCache(keys, values, index), stop
        return index

    @property
    def _shards(self) -> int:
        return self.device.settings.vllm_config.parallel_config.decode_context_parallel_size

    def _tokens_in(self, spec: Any, block_size: int) -> int:
        """Where ranks share caches out, a block's number stands for so many tokens on each."""
        return block_size if spec.may_be_sharded else block_size * self._shards


class BlockKind(PagedKind):
    transferable = False  # Its index keys are not.

    def bind(self, allocation: Allocation) -> RowIndex:
        shape, size = allocation.pages[0].spec, allocation.block_size
        layout = self.device.cache_layout(shape, math.gcd(size, shape.selected_block))
        index, blocks = (
            self.page_index(allocation, layout.block_size),
            allocation.regions[0].shape[1],
        )
        for page, memory in zip(allocation.pages, allocation.memory, strict=True):
            parts = lay_out_pages(memory.view(blocks, -1), shape, layout, size)
            page.layers[0].cache = PagedCache(*parts, index)
        return index


@cache
def _by_token(filling: Any) -> type[TokenIndex]:
    return type("ShardedTokenIndex", (TokenIndex, filling), {})


def _needs_packing(census: Census) -> bool:
    return any(shape.window or shape.compress_ratio > 1 for shape in chain(*census.stages))


def _packing(census: Census, least_block: int) -> tuple[dict[int | None, int], int]:
    """For each window the largest block that fits, and the bytes of the page that all share."""
    shapes = list(chain(*census.stages))
    full_block = math.lcm(least_block, *(shape.compress_ratio for shape in shapes))

    def page(window: int | None, block: int) -> int:
        return max(_bytes([s for s in own if s.window == window], block) for own in census.stages)

    def blocks(window: int | None) -> list[int]:
        ratios = (shape.compress_ratio for shape in shapes if shape.window == window)
        step = math.lcm(*ratios) if window else full_block
        return [size for size in range(step, full_block + 1, step) if full_block % size == 0]

    windows = sorted({shape.window for shape in shapes}, key=lambda window: window or 0)
    size = max(page(window, blocks(window)[0]) for window in windows)
    size += -size % _ALIGNMENT
    return {w: max(block for block in blocks(w) if page(w, block) <= size) for w in windows}, size


def _bytes(shapes: Iterable[SparseCache], block: int) -> int:
    return sum(block // shape.compress_ratio * shape.token_bytes for shape in shapes)
