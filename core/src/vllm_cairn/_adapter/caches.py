"""Sizing and allocating the caches that the layers declared."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_cairn._adapter import cache_contract
from vllm_cairn._adapter.bundles import Bundle, bundled, needs_bundles
from vllm_cairn._adapter.cache_builder import CacheBuilder
from vllm_cairn._adapter.cache_contract import keeps_every_token
from vllm_cairn._adapter.shared_pages import SharedPage, attention_planes
from vllm_cairn.caches import CacheShape, PagedCache, PagedLayer, lay_out_pages
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.indexes import PageIndex, PassingIndex, RowIndex, TokenIndex
from vllm_cairn.slots import filled
from vllm_cairn.states import RecurrentLayer, StateIndex, States

_log = logging.getLogger("vllm.cairn")

_BINDINGS = "cache", "states"


class Caches:
    """A draft's layers have memory of their own, and use the block numbers of the target's.

    vLLM's planner never sees them, so they need not have the size of a hybrid model's pages.
    """

    def __init__(
        self,
        device: Device,
        layers: Mapping[str, PagedLayer | RecurrentLayer],
        draft_layers: Mapping[str, PagedLayer | RecurrentLayer],
    ) -> None:
        self._device = device
        self._config = device.settings.vllm_config
        paged = {name: each for name, each in layers.items() if isinstance(each, PagedLayer)}
        self._paged = {name: each for name, each in paged.items() if each.cache_shape.lasting}
        self._passing = [each for each in paged.values() if not each.cache_shape.lasting]
        self._recurrent = {
            n: each for n, each in layers.items() if isinstance(each, RecurrentLayer)
        }
        self._drafts = [each for each in draft_layers.values() if isinstance(each, PagedLayer)]
        # Block numbers hold for the whole pipeline, though a stage may have one kind of layer.
        stages = from_every_rank(
            [each.cache_shape for each in self._paged.values()], get_pp_group()
        )
        self._shared = self._share_pages(list(chain.from_iterable(stages)))
        self._bundles = self._bundle(stages)
        self._indexes: dict[object, RowIndex] = {}
        self._draft_indexes: dict[object, RowIndex] = {}
        self._by_scheduler_block: list[torch.Tensor] = []
        self.pages: dict[str, tuple[CacheShape, Sequence[torch.Tensor]]] = {}

    @property
    def indexes(self) -> tuple[RowIndex, ...]:
        return tuple(self._indexes.values())

    @property
    def draft_indexes(self) -> tuple[RowIndex, ...]:
        return tuple(self._draft_indexes.values())

    def describe(self) -> dict[str, Any]:
        config, size = self._config, self._config.cache_config.block_size
        if self._bundles:
            return {
                name: cache_contract.describe(each.stand_in, each.page_bytes, each.block_size)
                for name, each in self._bundles.items()
            }
        return {
            name: cache_contract.describe(layer.cache_shape, self._page_bytes(name), size)
            for name, layer in self._paged.items()
        } | {
            name: cache_contract.describe_state(layer.state_parts, self._page_bytes(name), config)
            for name, layer in self._recurrent.items()
        }

    def one_context(self) -> int:
        """The bytes that one request of full length needs, with the block that none may own."""
        own: int = sum(
            described.max_memory_usage_bytes(self._config) + self._page_bytes(name)
            for name, described in self.describe().items()
        )
        planned, drafts = self._block_bytes
        least = -(-self._device.settings.max_length // self._config.cache_config.block_size) + 1
        return own + drafts * int(max(-(-own // planned), least))

    def for_the_planner(self, budget: int) -> int:
        """The part of `budget` that leaves the draft room for as many blocks."""
        planned, drafts = self._block_bytes
        return budget * planned // (planned + drafts)

    @cached_property
    def _block_bytes(self) -> tuple[int, int]:
        """What a block takes here: as the planner counts it, and for the draft. All stages ask."""
        if not self._config.speculative_config:
            return 1, 0
        own = self.describe()
        everything = {
            k: v for stage in from_every_rank(own, get_pp_group()) for k, v in stage.items()
        }
        groups = CacheBuilder().get_kv_cache_groups(self._config, everything)
        sizes = (
            sum(self._page_bytes(n) for n in group.layer_names if n in own) for group in groups
        )
        token_bytes = sum(layer.cache_shape.token_bytes for layer in self._drafts)
        return max(1, *sizes), token_bytes * self._config.cache_config.block_size

    def allocate(self, plan: KVCacheConfig) -> None:
        """Place every layer where vLLM's planner put it. Its groups overlay one allocation."""
        self.release()
        self._bind_passing()
        memory = self._device.allocate(
            max((each.size for each in plan.kv_cache_tensors), default=0)
        )
        groups = {
            name: (number, group.block_size)
            for number, group in enumerate(plan.kv_cache_groups)
            for name in group.layer_names
        }
        for tensor in plan.kv_cache_tensors:
            shape = len(tensor.layers), plan.num_blocks * tensor.block_stride
            regions = memory.as_strided(shape, (tensor.layer_stride, 1), tensor.offset)
            self._bind(tensor.layers, regions, plan.num_blocks, *groups[tensor.layers[0]])
        if self._drafts:
            number, group = next(
                each for each in enumerate(plan.kv_cache_groups) if keeps_every_token(each[1])
            )
            self._bind_drafts(plan.num_blocks, number, group.block_size)

    def allocate_for_padding(self) -> None:
        """Let all layers share the blocks of one step: padding rows keep nothing in them."""
        self.release()
        self._bind_passing()
        settings, block_size = self._device.settings, self._config.cache_config.block_size
        blocks = settings.max_tokens // block_size + settings.max_requests + 1
        sizes = {name: blocks * self._page_bytes(name) for name in self.describe()}
        memory = self._device.allocate(max(sizes.values(), default=0))
        for name, size in sizes.items():
            own = self._bundles[name].block_size if self._bundles else block_size
            self._bind([name], memory[None, :size], blocks, 0, own)
        self._bind_drafts(blocks, 0, block_size)

    def release(self) -> None:
        for layer in self._layers():
            for name in _BINDINGS:
                vars(layer).pop(name, None)
        self._indexes, self._draft_indexes, self._by_scheduler_block, self.pages = {}, {}, [], {}

    def take_over(self, old: "Caches") -> None:
        """Go on with the memory and the indexes of another build of the same model."""
        for layer, forerunner in zip(self._layers(), old._layers(), strict=True):
            vars(layer).update({k: v for k, v in vars(forerunner).items() if k in _BINDINGS})
        self._indexes, self._draft_indexes = old._indexes, old._draft_indexes
        self._by_scheduler_block, self.pages = old._by_scheduler_block, old.pages

    def zero(self, blocks: Sequence[int]) -> None:
        """Another group's bytes, or those of a request that failed, could read as NaN."""
        for block in blocks:
            for plane in self._by_scheduler_block:
                plane[block].zero_()

    def copy(self, source: int, target: int) -> None:
        for plane in self._by_scheduler_block:
            plane[target].copy_(plane[source])

    def _share_pages(self, shapes: Sequence[CacheShape]) -> SharedPage | None:
        own = [layer.state_parts for layer in self._recurrent.values()]
        states = list(chain.from_iterable(from_every_rank(own, get_pp_group())))
        if self._drafts and all(shape.window for shape in shapes):
            raise StartupError(
                "A draft model needs a target that keeps all its tokens in some layer.",
                "Choose the speculative method ngram or suffix.",
            )
        if not states:
            return None
        if not self._recurrent and get_pp_group().is_first_rank:
            # The scheduler ends chunks where states are cached only if the first stage has any.
            self._recurrent["stand_in"] = RecurrentLayer()
            self._recurrent["stand_in"].state_parts = states[0]
        page, cache = SharedPage.fit(self._device, shapes, states), self._config.cache_config
        if page.block_size != cache.block_size:
            _log.info("Blocks hold %d tokens, to be as large as a state.", page.block_size)
        cache.block_size = page.block_size
        if cache.enable_prefix_caching:
            cache.mamba_block_size = page.block_size
        return page

    def _bundle(self, stages: Sequence[Sequence[CacheShape]]) -> dict[str, Bundle]:
        if not needs_bundles(chain.from_iterable(stages)):
            return {}
        if self._shared or self._config.scheduler_config.disable_hybrid_kv_cache_manager:
            raise StartupError(
                "Compressed caches need vLLM's hybrid cache manager, and no recurrent layers.",
                "Start without --disable-hybrid-kv-cache-manager and --kv-transfer-config.",
            )
        cache, stage = self._config.cache_config, get_pp_group().rank_in_group
        bundles = bundled(list(self._paged.values()), stages, cache.block_size)
        cache.block_size = max(each.block_size for each in bundles.values())
        return {f"bundle.{stage}.window_{window}": each for window, each in bundles.items()}

    def _layers(self) -> list[object]:
        return [*self._paged.values(), *self._recurrent.values(), *self._passing, *self._drafts]

    def _page_bytes(self, name: str) -> int:
        if self._bundles:
            return self._bundles[name].page_bytes
        if self._shared:
            return self._shared.bytes
        return self._paged[name].cache_shape.token_bytes * int(self._config.cache_config.block_size)

    def _bind(
        self, names: Sequence[str], regions: torch.Tensor, blocks: int, group: int, block_size: int
    ) -> None:
        """`regions` has a row of bytes for each of these layers, whose caches are alike."""
        if self._bundles:
            pages = regions[0].view(blocks, -1)
            tokens = TokenIndex(self._device, group, block_size, block_size)
            self._indexes[names[0]] = tokens
            self._bundles[names[0]].bind(pages, tokens)
            self._by_scheduler_block.append(pages)
            return
        if self._shared and names[0] in self._recurrent:
            parts = self._shared.lay_out(regions)
            states = self._indexes[names[0]] = StateIndex(self._device, group, block_size, parts)
            for number, name in enumerate(names):
                self._recurrent[name].states = States(tuple(p[:, number] for p in parts), states)
            self._by_scheduler_block += parts
            return

        layers = [self._paged[name] for name in names]
        planes = self._bind_pages(layers, regions, blocks, group, block_size, self._indexes)
        for number, name in enumerate(names):
            self.pages[name] = layers[number].cache_shape, [plane[number] for plane in planes]

    def _bind_passing(self) -> None:
        device, size = self._device, self._device.block_size
        blocks = device.settings.max_tokens // size + device.settings.max_requests + 1
        shared: dict[CacheShape, PagedCache] = {}
        for layer in self._passing:
            if (shape := layer.cache_shape) not in shared:
                layout = device.cache_layout(shape, size)
                memory = device.allocate(blocks * size * shape.token_bytes).view(blocks, -1)
                index = self._indexes[shape] = PassingIndex(device, 0, size, layout.block_size)
                shared[shape] = PagedCache(*lay_out_pages(memory, shape, layout, size), index)
            layer.cache = shared[shape]

    def _bind_drafts(self, blocks: int, group: int, block_size: int) -> None:
        for layer in self._drafts:
            region = self._device.allocate(blocks * block_size * layer.cache_shape.token_bytes)
            self._bind_pages([layer], region[None], blocks, group, block_size, self._draft_indexes)

    def _bind_pages(
        self,
        layers: Sequence[PagedLayer],
        regions: torch.Tensor,
        blocks: int,
        group: int,
        block_size: int,
        indexes: dict[object, Any],
    ) -> list[torch.Tensor]:
        """Returns the planes, as [layers, blocks, bytes]."""
        shape = layers[0].cache_shape
        layout = self._device.cache_layout(shape, block_size)
        kind = TokenIndex if shape.gathered else filled(PageIndex)
        if (key := (kind, group, block_size, layout.block_size, shape.causal)) not in indexes:
            indexes[key] = kind(self._device, *key[1:])
        regions = regions[:, : blocks * block_size * shape.token_bytes]
        for layer, region in zip(layers, regions, strict=True):
            pages = lay_out_pages(region.view(blocks, -1), shape, layout, block_size)
            layer.cache = PagedCache(*pages, indexes[key])
        widths = [blocks * width for width in attention_planes(self._device, shape, block_size)]
        planes = [plane.unflatten(1, (blocks, -1)) for plane in regions.split(widths, dim=1)]
        self._by_scheduler_block += [plane.transpose(0, 1) for plane in planes]
        return planes
