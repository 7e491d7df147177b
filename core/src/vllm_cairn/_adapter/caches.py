"""Sizing and allocating the caches that the layers declared."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_cairn._adapter import cache_contract
from vllm_cairn.attention import Attention
from vllm_cairn.caches import PagedCache, PageIndex, lay_out_pages
from vllm_cairn.device import Device


class Caches:
    def __init__(self, device: Device, attentions: Mapping[str, Attention]) -> None:
        self._device = device
        self._config = device.settings.vllm_config
        self._attentions = attentions
        self._indexes: dict[tuple[int, int], PageIndex] = {}
        self._by_scheduler_block: list[torch.Tensor] = []

    @property
    def indexes(self) -> tuple[PageIndex, ...]:
        return tuple(self._indexes.values())

    def describe(self) -> dict[str, Any]:
        return {
            name: cache_contract.describe(attention.cache_shape, self._config)
            for name, attention in self._attentions.items()
        }

    def one_context(self) -> int:
        """The bytes that one request of full length needs, with the block that none may own."""
        described = self.describe().values()
        needed: int = sum(each.max_memory_usage_bytes(self._config) for each in described)
        return needed + sum(map(self._page_bytes, self._attentions.values()))

    def allocate(self, plan: KVCacheConfig) -> None:
        """Place every layer where vLLM's planner put it. Its groups overlay one allocation."""
        self._forget()
        memory = self._device.allocate(max(tensor.size for tensor in plan.kv_cache_tensors))
        groups = {
            name: (number, cache_contract.block_size_of(group))
            for number, group in enumerate(plan.kv_cache_groups)
            for name in group.layer_names
        }
        for tensor in plan.kv_cache_tensors:
            for number, name in enumerate(tensor.layers):
                start = tensor.offset + number * tensor.layer_stride
                region = memory[start : start + plan.num_blocks * tensor.block_stride]
                self._bind(self._attentions[name], region.view(plan.num_blocks, -1), *groups[name])

    def allocate_for_padding(self) -> None:
        """Let all layers share the blocks of one step: padding rows keep nothing in them."""
        self._forget()
        settings, block_size = self._device.settings, self._config.cache_config.block_size
        blocks = settings.max_tokens // block_size + settings.max_requests + 1
        sizes = {each: blocks * self._page_bytes(each) for each in self._attentions.values()}
        memory = self._device.allocate(max(sizes.values()))
        for attention, size in sizes.items():
            self._bind(attention, memory[:size].view(blocks, -1), 0, block_size)

    def zero(self, blocks: Sequence[int]) -> None:
        chosen = self._device.upload(np.array(blocks, np.int64))
        for part in self._by_scheduler_block:
            part.index_fill_(0, chosen, 0)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        old, new = self._device.upload(np.array([sources, targets], np.int64))
        for part in self._by_scheduler_block:
            part[new] = part[old]

    def _forget(self) -> None:
        self._indexes.clear()
        self._by_scheduler_block.clear()

    def _page_bytes(self, attention: Attention) -> int:
        return attention.cache_shape.token_bytes * int(self._config.cache_config.block_size)

    def _bind(self, attention: Attention, pages: torch.Tensor, group: int, block_size: int) -> None:
        layout = self._device.cache_layout(attention.cache_shape, block_size)
        key = group, layout.block_size
        if key not in self._indexes:
            self._indexes[key] = PageIndex(self._device, group, block_size, layout.block_size)
        keys, values = lay_out_pages(pages, attention.cache_shape, layout, block_size)
        attention.cache = PagedCache(keys, values, self._indexes[key])
        self._by_scheduler_block += [part.unflatten(0, (len(pages), -1)) for part in (keys, values)]
