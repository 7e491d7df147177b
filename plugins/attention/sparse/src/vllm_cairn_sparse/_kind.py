"""The cache kinds of a `SparseCache` and a `BlockCache`.

With windows or compression, their sizes per token differ a thousandfold. vLLM's planner would even
that out with blocks of tens of thousands of tokens, and a prefix hit would need a whole one. So all
of a pipeline stage's caches with the same window are then one layer to it, side by side in a page.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import attrs
from torch import Tensor

from vllm_cairn import StartupError
from vllm_cairn.cache_kinds import Allocation, Census, Page, PagedKind
from vllm_cairn.caches import CachedLayer, CacheShape, PagedCache, lay_out_pages
from vllm_cairn.indexes import PageIndex, RowIndex
from vllm_cairn.planes import Plane
from vllm_cairn.slots import filled
from vllm_cairn_sparse._options import splits_tokens
from vllm_cairn_sparse.caches import SparseCache, TokenIndex
from vllm_cairn_sparse.runs import RunsIndex

# Small pages then divide it, so an operator that wants them contiguous can count in them.
_ALIGNMENT = 1 << 14


@attrs.frozen
class PackedCacheGroup:
    """The spec of such a page."""

    window: int | None


class SparseKind(PagedKind):
    def page_index(
        self,
        allocation: Allocation,
        kernel_block: int | None = None,
        causal: bool = True,
        make: Any = None,
    ) -> PageIndex:
        spec = allocation.pages[0].spec
        make = RunsIndex if causal and splits_tokens(self.device.settings) else TokenIndex
        if self._shards > 1 and spec.may_be_sharded:
            make = _by_token(filled(PageIndex))
        elif isinstance(spec, PackedCacheGroup) and spec.window:
            make = partial(make, window=spec.window)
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
                "Start with --no-disable-hybrid-kv-cache-manager.",
            )
        return max(self._packing(census, block_size)[0].values()), 0

    def pages(
        self, layers: Mapping[str, CachedLayer], census: Census, block_size: int
    ) -> Mapping[str, Page]:
        """Every stage has every packed page, if only an empty one."""
        if not _needs_packing(census):
            return super().pages(layers, census, block_size)
        blocks, size = self._packing(census, block_size)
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
        index = self.page_index(allocation)
        for layer, entries in _unpacked(allocation):
            keys, values = entries.tensor_split([layer.cache_spec.key_width], dim=3)
            layer.cache = PagedCache(keys, values, index)
        return index

    def planes(
        self, allocation: Allocation, index: RowIndex
    ) -> Iterator[tuple[CachedLayer, Plane]]:
        if not isinstance(spec := allocation.pages[0].spec, PackedCacheGroup):
            yield from super().planes(allocation, index)
            return
        for layer, entries in _unpacked(allocation):
            tokens = layer.cache_spec.compress_ratio
            yield layer, Plane(entries, allocation.group, index, tokens, window=spec.window)

    def _packing(self, census: Census, least_block: int) -> tuple[dict[int | None, int], int]:
        """Each window's block, and the bytes of the page that all share."""
        # The other side of a split must free the same blocks, however its pipeline is cut.
        travels = self.device.settings.vllm_config.kv_transfer_config is not None
        stages = [list(chain(*census.stages))] if travels else census.stages
        blocks = _largest_blocks(stages, least_block)
        return blocks, _aligned(max(_page(census.stages, *each) for each in blocks.items()))

    @property
    def _shards(self) -> int:
        return self.device.settings.vllm_config.parallel_config.decode_context_parallel_size

    def _tokens_in(self, spec: Any, block_size: int) -> int:
        """Where ranks share caches out, a block's number stands for so many tokens on each."""
        return block_size if spec.may_be_sharded else block_size * self._shards


class BlockKind(PagedKind):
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


def _unpacked(allocation: Allocation) -> Iterator[tuple[Any, Tensor]]:
    """Each layer of a packed page, with its [blocks, entries, heads, key and value]."""
    (page,), (memory,), start = allocation.pages, allocation.regions[0], 0
    layer: Any
    for layer in page.layers:
        shape, size = layer.cache_spec, allocation.block_size
        stop = start + _bytes([shape], size)
        entries = memory[:, start:stop].view(shape.dtype)
        yield layer, entries.unflatten(1, (size // shape.compress_ratio, shape.heads, -1))
        start = stop


@cache
def _by_token(filling: Any) -> type[TokenIndex]:
    return type("ShardedTokenIndex", (TokenIndex, filling), {})


def _needs_packing(census: Census) -> bool:
    return any(shape.window or shape.compress_ratio > 1 for shape in chain(*census.stages))


def _largest_blocks(stages: Sequence[Sequence[Any]], least_block: int) -> dict[int | None, int]:
    """For each window, the largest that fits the page that any window's smallest needs."""
    shapes = list(chain(*stages))
    full_block = math.lcm(least_block, *(shape.compress_ratio for shape in shapes))

    def blocks(window: int | None) -> list[int]:
        ratios = (shape.compress_ratio for shape in shapes if shape.window == window)
        step = math.lcm(*ratios) if window else full_block
        return [size for size in range(step, full_block + 1, step) if full_block % size == 0]

    windows = sorted({shape.window for shape in shapes}, key=lambda window: window or 0)
    size = _aligned(max(_page(stages, window, blocks(window)[0]) for window in windows))
    return {w: max(b for b in blocks(w) if _page(stages, w, b) <= size) for w in windows}


def _page(stages: Sequence[Sequence[Any]], window: int | None, block: int) -> int:
    return max(_bytes([s for s in own if s.window == window], block) for own in stages)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _bytes(shapes: Iterable[SparseCache], block: int) -> int:
    return sum(block // shape.compress_ratio * shape.token_bytes for shape in shapes)
