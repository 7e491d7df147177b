"""The cache kind: a block's codes, and after them its scales."""

import math
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from vllm_cairn.cache_kinds import Allocation, CacheKind
from vllm_cairn.caches import CachedLayer, CacheLayout, CacheShape
from vllm_cairn.indexes import PageIndex, RowIndex
from vllm_cairn.planes import Plane


@attrs.frozen
class WholeEntries(CacheShape):
    contiguous_entries = True


@attrs.frozen
class Int8Shape:
    codes: CacheShape
    has_scales: bool
    """Whether each head's key and value have an fp32 scale apart from the `codes`."""

    @property
    def window(self) -> int | None:
        return self.codes.window

    @property
    def planes(self) -> list[int]:
        """A token's bytes in the keys, the values, and the scales of each."""
        widths = self.codes.key_width, self.codes.value_width, *[4, 4] * self.has_scales
        return [self.codes.heads * width for width in widths]

    @property
    def token_bytes(self) -> int:
        return sum(self.planes)


@attrs.frozen
class Planes:
    """What the kind hands to a layer's coding."""

    index: PageIndex
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


class Int8Kind(CacheKind):
    def regions(self, spec: Int8Shape, block_size: int) -> tuple[int, ...]:
        apart = self.device.cache_layout(spec.codes, block_size).separate_kv
        sizes = spec.planes if apart else [spec.token_bytes]
        return tuple(block_size * size for size in sizes if size)

    def bind(self, allocation: Allocation) -> PageIndex:
        spec = allocation.pages[0].spec
        layout = self.device.cache_layout(spec.codes, allocation.block_size)
        index = self.page_index(allocation, layout.block_size, spec.codes.causal)
        for page, memory in zip(allocation.pages, allocation.memory, strict=True):
            for layer in page.layers:
                layer.cache = lay_out(memory, spec, layout, index)
        return index

    def planes(
        self, allocation: Allocation, index: RowIndex
    ) -> Iterator[tuple[CachedLayer, Plane]]:
        spec = allocation.pages[0].spec
        layout = self.device.cache_layout(spec.codes, allocation.block_size)
        for page, memory in zip(allocation.pages, allocation.memory, strict=True):
            for data in _views(memory, spec, layout):
                yield page.layers[0], Plane(data, allocation.group, index, window=spec.window)


def lay_out(memory: Tensor, spec: Int8Shape, layout: CacheLayout, index: PageIndex) -> Planes:
    """Views of flat `memory`, each as [blocks, tokens, heads, width]. Scales have a width of 1."""
    return Planes(index, *_views(memory, spec, layout))


def _views(memory: Tensor, spec: Int8Shape, layout: CacheLayout) -> Iterator[Tensor]:
    sizes = [layout.block_size * size for size in spec.planes]
    blocks = len(memory) // sum(sizes)
    if layout.separate_kv:
        pieces = memory.split([blocks * size for size in sizes])
        parts = [part.view(blocks, size) for part, size in zip(pieces, sizes, strict=True)]
    else:
        parts = list(memory.view(blocks, -1).split(sizes, dim=1))

    def arranged(part: Tensor, order: str, dtype: torch.dtype) -> Tensor:
        extent = {"t": layout.block_size, "h": spec.codes.heads}
        extent["w"] = part.shape[1] // dtype.itemsize // math.prod(extent.values())
        stored = part.view(dtype).view(blocks, *(extent[name] for name in order))
        return stored.permute(0, *(1 + order.index(name) for name in "thw"))

    orders = layout.key_order, layout.value_order, "htw", "htw"
    dtypes = torch.int8, torch.int8, torch.float32, torch.float32
    return map(arranged, parts, orders, dtypes)
