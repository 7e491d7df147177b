"""Sizing and allocating the caches that the layers declared."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_cairn._adapter import cache_contract
from vllm_cairn._adapter.communicator import from_every_rank
from vllm_cairn._adapter.shared_pages import SharedPage, attention_planes
from vllm_cairn.caches import PagedCache, PagedLayer, lay_out_pages
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex, RowIndex
from vllm_cairn.slots import filled
from vllm_cairn.states import RecurrentLayer, StateIndex, States

_log = logging.getLogger("vllm.cairn")


class Caches:
    def __init__(self, device: Device, layers: Mapping[str, PagedLayer | RecurrentLayer]) -> None:
        self._device = device
        self._config = device.settings.vllm_config
        self._paged = {name: each for name, each in layers.items() if isinstance(each, PagedLayer)}
        self._recurrent = {
            n: each for n, each in layers.items() if isinstance(each, RecurrentLayer)
        }
        self._shared = self._share_pages()
        self._indexes: dict[object, RowIndex] = {}
        self._by_scheduler_block: list[torch.Tensor] = []

    @property
    def indexes(self) -> tuple[RowIndex, ...]:
        return tuple(self._indexes.values())

    def describe(self) -> dict[str, Any]:
        config = self._config
        return {
            name: cache_contract.describe(layer.cache_shape, self._page_bytes(name), config)
            for name, layer in self._paged.items()
        } | {
            name: cache_contract.describe_state(layer.state_parts, self._page_bytes(name), config)
            for name, layer in self._recurrent.items()
        }

    def one_context(self) -> int:
        """The bytes that one request of full length needs, with the block that none may own."""
        return sum(
            described.max_memory_usage_bytes(self._config) + self._page_bytes(name)
            for name, described in self.describe().items()
        )

    def allocate(self, plan: KVCacheConfig) -> None:
        """Place every layer where vLLM's planner put it. Its groups overlay one allocation."""
        self._forget()
        memory = self._device.allocate(
            max((each.size for each in plan.kv_cache_tensors), default=0)
        )
        groups = {
            name: (number, cache_contract.block_size_of(group))
            for number, group in enumerate(plan.kv_cache_groups)
            for name in group.layer_names
        }
        for tensor in plan.kv_cache_tensors:
            shape = len(tensor.layers), plan.num_blocks * tensor.block_stride
            regions = memory.as_strided(shape, (tensor.layer_stride, 1), tensor.offset)
            self._bind(tensor.layers, regions, plan.num_blocks, *groups[tensor.layers[0]])

    def allocate_for_padding(self) -> None:
        """Let all layers share the blocks of one step: padding rows keep nothing in them."""
        self._forget()
        settings, block_size = self._device.settings, self._config.cache_config.block_size
        blocks = settings.max_tokens // block_size + settings.max_requests + 1
        sizes = {name: blocks * self._page_bytes(name) for name in self._paged | self._recurrent}
        memory = self._device.allocate(max(sizes.values(), default=0))
        for name, size in sizes.items():
            self._bind([name], memory[None, :size], blocks, 0, block_size)

    def zero(self, blocks: Sequence[int]) -> None:
        """vLLM asks for this in hybrid models: another group's bytes could read as NaN."""
        for block in blocks:
            for plane in self._by_scheduler_block:
                plane[block].zero_()

    def copy(self, source: int, target: int) -> None:
        for plane in self._by_scheduler_block:
            plane[target].copy_(plane[source])

    def _share_pages(self) -> SharedPage | None:
        # Block numbers hold for the whole pipeline, though a stage may have one kind of layer.
        def of_all_stages(own: list[Any]) -> list[Any]:
            return list(chain.from_iterable(from_every_rank(own, get_pp_group())))

        shapes = of_all_stages([layer.cache_shape for layer in self._paged.values()])
        states = of_all_stages([layer.state_parts for layer in self._recurrent.values()])
        if not states:
            return None
        page, cache = SharedPage.fit(self._device, shapes, states), self._config.cache_config
        if page.block_size != cache.block_size:
            _log.info("Blocks hold %d tokens, to be as large as a state.", page.block_size)
        cache.block_size = page.block_size
        if cache.enable_prefix_caching:
            cache.mamba_block_size = page.block_size
        return page

    def _forget(self) -> None:
        self._indexes.clear()
        self._by_scheduler_block.clear()

    def _page_bytes(self, name: str) -> int:
        if self._shared:
            return self._shared.bytes
        return self._paged[name].cache_shape.token_bytes * int(self._config.cache_config.block_size)

    def _bind(
        self, names: Sequence[str], regions: torch.Tensor, blocks: int, group: int, block_size: int
    ) -> None:
        """`regions` has a row of bytes for each of these layers, whose caches are alike."""
        if self._shared and names[0] in self._recurrent:
            parts = self._shared.lay_out(regions)
            states = self._indexes[names[0]] = StateIndex(self._device, group, block_size, parts)
            for number, name in enumerate(names):
                self._recurrent[name].states = States(tuple(p[:, number] for p in parts), states)
            self._by_scheduler_block += parts
            return

        shape = self._paged[names[0]].cache_shape
        layout = self._device.cache_layout(shape, block_size)
        key = group, layout.block_size
        index: Any = self._indexes.get(key) or filled(PageIndex)(
            self._device, group, block_size, layout.block_size
        )
        self._indexes[key] = index
        regions = regions[:, : blocks * block_size * shape.token_bytes]
        for name, region in zip(names, regions, strict=True):
            pages = lay_out_pages(region.view(blocks, -1), shape, layout, block_size)
            self._paged[name].cache = PagedCache(*pages, index)
        widths = [blocks * width for width in attention_planes(self._device, shape, block_size)]
        planes = (plane.unflatten(1, (blocks, -1)) for plane in regions.split(widths, dim=1))
        self._by_scheduler_block += [plane.transpose(0, 1) for plane in planes]
