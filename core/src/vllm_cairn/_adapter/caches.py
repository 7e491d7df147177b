"""Sizing and allocating the caches that the layers declared."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain, groupby, pairwise
from typing import Any

from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_cairn._adapter import cache_planning
from vllm_cairn._adapter.cache_planning import Planned, keeps_every_token, kind_of, plan_pages
from vllm_cairn.cache_kinds import Allocation, CacheKind, Page
from vllm_cairn.caches import CachedLayer, CacheShape
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.indexes import RowIndex
from vllm_cairn.planes import Plane
from vllm_cairn.states import StateShape

_log = logging.getLogger("vllm.cairn")


class Caches:
    """A draft's layers have memory of their own, and use the block numbers of the target's.

    vLLM's planner never sees them, so they need not have the size of a hybrid model's pages.
    """

    def __init__(
        self, device: Device, layers: Mapping[str, CachedLayer], drafts: Mapping[str, CachedLayer]
    ) -> None:
        self._device, self._layers = device, {**layers, **drafts}
        config = self._config = device.settings.vllm_config
        kinds = device.settings.plugins.roles("cairn_caches", "cache kind '{.__name__}'")
        stages = from_every_rank([each.cache_spec for each in layers.values()], get_pp_group())
        pages, size = plan_pages(device, kinds, layers, stages, get_pp_group().rank_in_group)
        if size != config.cache_config.block_size:
            _log.info("Blocks hold %d tokens, so that all of the model's caches fit them.", size)
        config.cache_config.block_size = size
        if config.cache_config.enable_prefix_caching and config.cache_config.mamba_block_size:
            config.cache_config.mamba_block_size = size
        self._planned = {name: each for name, each in pages.items() if not each.page.own_blocks}
        self._unplanned = [each for each in pages.values() if each.page.own_blocks]

        shapes = [s for s in chain(*stages) if isinstance(s, CacheShape)]
        growing = [s for s in shapes if not s.window] or shapes  # Small windows may stay beside.
        if config.cache_config.cache_dtype != "auto" and device.settings.dtype in (
            each.dtype for each in growing
        ):
            raise StartupError(
                "No plugin in use quantizes the caches of all of this model's layers.",
                "Start without --kv-cache-dtype.",
            )
        is_mixed = len(growing) < len(shapes) and len({each.token_bytes for each in shapes}) > 1
        if is_mixed and config.parallel_config.decode_context_parallel_size > 1:
            raise StartupError(
                "The model's layers with and without a window differ in cache size, so its cache "
                "cannot be shared out.",
                "The nearest that works is --decode-context-parallel-size 1.",
            )
        forgets = (isinstance(s, StateShape) or getattr(s, "window", 0) for s in chain(*stages))
        if drafts and all(forgets):
            raise StartupError(
                "A draft model needs a target that keeps all its tokens in some layer.",
                "Choose the speculative method ngram or suffix.",
            )
        self._drafts = []
        for layer in drafts.values():
            kind = kind_of(device, spec := layer.cache_spec, kinds)
            regions = kind(device).regions(spec, size)
            self._drafts.append(Planned(kind, Page(spec, [layer], size, regions), sum(regions)))
        self.release()

    def describe(self) -> dict[str, Any]:
        return {n: cache_planning.describe(each, self._config) for n, each in self._planned.items()}

    def one_context(self) -> int:
        """The bytes that one request of full length needs, with the block that none may own."""
        blocks: int = sum(g.max_allocated_blocks_per_request(self._config) for g in self._groups)
        return (blocks + 1) * sum(self._block_bytes())

    def for_the_planner(self, budget: int) -> int:
        """The part of `budget` that leaves the draft room for as many blocks."""
        planned, drafts = self._block_bytes()
        return budget * planned // (planned + drafts)

    @cached_property
    def _groups(self) -> Any:
        """Those that vLLM's planner will make. All stages must ask."""
        stages = from_every_rank(self.describe(), get_pp_group())
        everything = {name: each for stage in stages for name, each in stage.items()}
        return cache_planning.CacheBuilder().get_kv_cache_groups(self._config, everything)

    def _block_bytes(self) -> tuple[int, int]:
        """What a block takes here: as the planner counts it, and for the draft."""
        own = self._planned
        sizes = (sum(own[n].bytes for n in group.layer_names if n in own) for group in self._groups)
        return max([1, *sizes]), sum(each.bytes for each in self._drafts)

    def allocate(self, plan: KVCacheConfig) -> None:
        """Place every page where vLLM's planner put it. Its groups overlay one allocation."""
        kinds, tensors = self._begin(), plan.kv_cache_tensors
        memory = self._device.allocate(max((each.size for each in tensors), default=0))
        self.memory.append(memory)
        groups = {
            name: (number, group.block_size)
            for number, group in enumerate(plan.kv_cache_groups)
            for name in group.layer_names
        }
        for tensor in tensors:
            shape = len(tensor.layers), plan.num_blocks * tensor.block_stride
            rows = memory[tensor.offset :].as_strided(shape, (tensor.layer_stride, 1))
            for _, run in groupby(tensor.layers, lambda name: self._planned[name].page.spec):
                names = list(run)
                own, rows = rows.tensor_split([len(names)])
                self._bind_planned(kinds, names, own, plan.num_blocks, *groups[names[0]])
        _require_aligned(self._regions)
        if self._drafts:
            number, group = next(
                each for each in enumerate(plan.kv_cache_groups) if keeps_every_token(each[1])
            )
            self._bind_drafts(plan.num_blocks, number, group.block_size)

    def allocate_for_padding(self) -> None:
        """Let all layers share the blocks of one step: padding rows keep nothing in them."""
        kinds, settings = self._begin(), self._device.settings
        size = self._config.cache_config.block_size
        blocks = settings.max_tokens // size + settings.max_requests + 1
        largest = max((each.bytes for each in self._planned.values()), default=0)
        memory = self._device.allocate(blocks * largest)[None]
        for name, each in self._planned.items():
            self._bind_planned(kinds, [name], memory, blocks, 0, each.page.block_size)
        self._bind_drafts(blocks, 0, size)

    def release(self) -> None:
        for layer in self._layers.values():
            vars(layer).pop("cache", None)
        self.indexes: list[RowIndex] = []
        self.draft_indexes: list[RowIndex] = []
        self.transferable: dict[str, tuple[Any, Sequence[Tensor]]] = {}
        self.memory: list[Tensor] = []
        self._bound: list[tuple[CacheKind, Allocation, RowIndex]] = []
        self._regions: list[Tensor] = []

    def planes(self) -> dict[str, list[Plane] | None]:
        found: dict[int, list[Plane]] = {}
        for kind, allocation, index in (each for each in self._bound if each[0].transferable):
            for page in allocation.pages:
                found |= {id(layer): [] for layer in page.layers}
            for layer, plane in kind.planes(allocation, index):
                found[id(layer)] += [plane] if plane.data.numel() else []
        return {each.transfer_name(n): found.get(id(each)) for n, each in self._layers.items()}

    def take_over(self, old: "Caches") -> None:
        """Go on with the memory and the indexes of another build of the same model."""
        for layer, forerunner in zip(self._layers.values(), old._layers.values(), strict=True):
            if "cache" in vars(forerunner):
                layer.cache = forerunner.cache
        self.indexes, self.draft_indexes = old.indexes, old.draft_indexes
        self._regions, self.transferable = old._regions, old.transferable
        self.memory = old.memory

    def zero(self, blocks: Sequence[int]) -> None:
        """Another group's bytes, or those of a request that failed, could read as NaN."""
        for block in blocks:
            for region in self._regions:
                region[:, block].zero_()

    def copy(self, source: int, target: int) -> None:
        for region in self._regions:
            region[:, target].copy_(region[:, source])

    def _begin(self) -> Callable[[type], CacheKind]:
        """Start a round of allocating. The result gives its one instance of each kind."""
        self.release()
        kinds = cache(lambda kind: kind(self._device))
        for each in self._unplanned:
            blocks, size = each.page.own_blocks or 0, each.page.block_size
            memory = self._device.allocate(blocks * each.bytes)[None]
            self._bind(kinds(each.kind), [each.page], memory, (blocks, 0, size), self.indexes)
        return kinds

    def _bind_planned(
        self, kinds: Callable[[type], CacheKind], names: list[str], memory: Tensor, *place: int
    ) -> None:
        kind, pages = kinds(self._planned[names[0]].kind), [self._planned[n].page for n in names]
        self._regions += (regions := self._bind(kind, pages, memory, place, self.indexes))
        for number, name in enumerate(names if kind.transferable else ()):
            self.transferable[name] = pages[number].spec, [region[number] for region in regions]

    def _bind_drafts(self, blocks: int, group: int, size: int) -> None:
        kinds = cache(lambda kind: kind(self._device))
        for each in self._drafts:
            memory = self._device.allocate(blocks * each.bytes * size // each.page.block_size)[None]
            place, kind = (blocks, group, size), kinds(each.kind)
            self._regions += self._bind(kind, [each.page], memory, place, self.draft_indexes)
            self.memory.append(memory[0])

    def _bind(
        self,
        kind: CacheKind,
        pages: list[Page],
        memory: Tensor,
        place: Sequence[int],
        indexes: list[RowIndex],
    ) -> list[Tensor]:
        """Bind `pages` to the rows of `memory`, and note their index. Returns the regions."""
        (blocks, group, block_size), first = place, pages[0]
        growth = 1 if isinstance(first.spec, StateShape) else block_size // first.block_size
        sizes = [growth * size for size in first.regions]
        memory = memory[:, : blocks * sum(sizes)]
        parts = zip(memory.split([blocks * size for size in sizes], dim=1), sizes, strict=True)
        regions = [part.unflatten(1, (blocks, size)) for part, size in parts]
        allocation = Allocation(pages, memory, regions, group, block_size)
        if (index := kind.bind(allocation)) not in indexes:
            indexes.append(index)
        self._bound.append((kind, allocation, index))
        return regions


def _require_aligned(regions: Sequence[Tensor]) -> None:
    """Groups take turns with a block number, so where they overlap its bytes must be the same."""
    spans = {(row.storage_offset(), row.numel()) for each in regions for row in each if row.numel()}
    if any(start + size > following for (start, size), (following, _) in pairwise(sorted(spans))):
        raise StartupError(
            "The model's groups of layers would share memory, but divide a block differently.",
            "Start with --disable-hybrid-kv-cache-manager, or without a plugin that adds a cache.",
        )
