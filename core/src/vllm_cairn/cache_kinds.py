"""What a plugin supplies for a new kind of cache: its size, its views and its index.

Core has vLLM's planner place the blocks, and allocates, zeroes and copies them. So preemption,
prefix caching and transfers work for any kind that keeps a block's data within its regions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
from torch import Tensor

from vllm_cairn.caches import CachedLayer, CacheShape, PagedCache, lay_out_pages
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex, RowIndex
from vllm_cairn.planes import Plane
from vllm_cairn.slots import filled

__all__ = ["Allocation", "CacheKind", "Census", "Page", "PagedKind"]


@attrs.frozen
class Page:
    """One layer as vLLM's planner sees it. It may stand for several of the model's, or for none."""

    spec: Any
    """What its `layers` declared. A `window` attribute lets the scheduler free earlier blocks.

    With `holds_encoder_output`, a request gets blocks for that output, and none for its tokens.
    """
    layers: Sequence[CachedLayer]
    block_size: int
    regions: tuple[int, ...]
    """The bytes of one block in each region. A region has all blocks, one after another."""
    own_blocks: int | None = None
    """If it is set, the planner does not see this page, which gets that many blocks to itself."""


@attrs.frozen
class Census:
    """What the whole model declared. Block numbers and sizes hold for all pipeline stages."""

    stages: Sequence[Sequence[Any]]
    """For each stage, the specs of this kind."""
    stage: int
    """This rank's."""
    others: Sequence[tuple["CacheKind", Any]]
    """The other kinds' specs, from all stages."""


@attrs.frozen
class Allocation:
    """The memory of pages that have one spec, and belong to one of the scheduler's groups."""

    pages: Sequence[Page]
    memory: Tensor
    """uint8 [pages, bytes]: each page's regions, one after another."""
    regions: Sequence[Tensor]
    """The same memory by region, each as uint8 [pages, blocks, bytes]."""
    group: int
    """Which of `Request.blocks` has their block numbers."""
    block_size: int
    """The tokens in a block. The planner may have chosen a multiple of `Page.block_size`."""


class CacheKind(ABC):
    """How the caches of one class of spec are stored. One is made for each round of allocating."""

    transferable: ClassVar[bool] = True
    """Whether a KV connector restores a block by copying its bytes in each region."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._indexes: dict[object, PageIndex] = {}

    @abstractmethod
    def regions(self, spec: Any, block_size: int) -> tuple[int, ...]:
        """The bytes that a block of `block_size` tokens takes in each region of one layer."""

    @abstractmethod
    def bind(self, allocation: Allocation) -> RowIndex:
        """Set each layer's `cache` to views of its memory. Return the index to update each step."""

    def planes(
        self, allocation: Allocation, index: RowIndex
    ) -> Iterator[tuple[CachedLayer, Plane]]:
        """What `bind` gave each layer, for transfers.

        By default a block's bytes in each region, which move only between engines that agree on
        their heads and tokens.
        """
        for number, page in enumerate(allocation.pages):
            window = getattr(page.spec, "window", None)
            for region in allocation.regions if page.layers else ():
                data, size = region[number, :, None, None], allocation.block_size
                yield page.layers[0], Plane(data, allocation.group, index, size, window=window)

    def fit(self, census: Census, block_size: int) -> tuple[int, int]:
        """Return the block size that it needs, and the bytes to pad every kind's pages to.

        The `block_size` given is the user's or the device's, or else what another kind has needed.
        """
        return block_size, 0

    def pages(
        self, layers: Mapping[str, CachedLayer], census: Census, block_size: int
    ) -> Mapping[str, Page]:
        """What the planner sees of this stage's `layers`, by name. By default, each by itself."""
        return {
            name: Page(
                each.cache_spec, [each], block_size, self.regions(each.cache_spec, block_size)
            )
            for name, each in layers.items()
        }

    def page_index(
        self,
        allocation: Allocation,
        kernel_block: int | None = None,
        causal: bool = True,
        make: Callable[..., PageIndex] | None = None,
    ) -> PageIndex:
        """The index of an allocation's blocks. Allocations with equal arguments share one.

        `kernel_block` is its block size, if that is smaller than the scheduler's. `make` is its
        class, if that is not what fills the slot `PageIndex`.
        """
        size = allocation.block_size
        make = make or filled(PageIndex)
        if getattr(make, "is_sharded", False) and getattr(allocation.pages[0].spec, "window", None):
            make = PageIndex  # vLLM's scheduler shares no window out.
        key = make, allocation.group, size, kernel_block or size, causal
        if key not in self._indexes:
            self._indexes[key] = make(self.device, *key[1:])
        return self._indexes[key]


class PagedKind(CacheKind):
    """The kind of a `CacheShape`: a `PagedCache`, in the layout that the device asks for."""

    index_class: ClassVar[type[PageIndex] | None] = None
    """A subclass's own index, in place of what fills the slot `PageIndex`."""

    def regions(self, spec: CacheShape, block_size: int) -> tuple[int, ...]:
        widths = [spec.key_width, spec.value_width]
        if not self.device.cache_layout(spec, block_size).separate_kv:
            widths = [sum(widths)]
        return tuple(block_size * spec.heads * width * spec.dtype.itemsize for width in widths)

    def bind(self, allocation: Allocation) -> RowIndex:
        shape, size = allocation.pages[0].spec, allocation.block_size
        layout, blocks = self.device.cache_layout(shape, size), allocation.regions[0].shape[1]
        index = self.page_index(allocation, layout.block_size, shape.causal, self.index_class)
        for page, memory in zip(allocation.pages, allocation.memory, strict=True):
            cache = PagedCache(*lay_out_pages(memory.view(blocks, -1), shape, layout, size), index)
            for layer in page.layers:
                layer.cache = cache
        return index

    def planes(
        self, allocation: Allocation, index: RowIndex
    ) -> Iterator[tuple[CachedLayer, Plane]]:
        layers = [page.layers[0] for page in allocation.pages]
        window, size = allocation.pages[0].spec.window, allocation.memory.shape[1]
        caches = [layer.cache for layer in layers]
        # A subclass may keep more than keys and values.
        if any(type(c) is not PagedCache or c.keys.nbytes + c.values.nbytes < size for c in caches):
            yield from super().planes(allocation, index)
            return
        for layer, cache in zip(layers, caches, strict=True):
            for data in cache.keys, cache.values:
                yield layer, Plane(data, allocation.group, index, window=window)
