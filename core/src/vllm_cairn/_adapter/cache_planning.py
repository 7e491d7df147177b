"""Turning what the layers declared into pages, and describing those to vLLM's planner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import attrs
import torch
from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from vllm_cairn.cache_kinds import CacheKind, Census, Page
from vllm_cairn.caches import CachedLayer, CacheShape
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.states import StateShape


@attrs.frozen
class Planned:
    kind: type[CacheKind]
    page: Page
    bytes: int
    """Of one block, with any padding."""


def kind_of(device: Device, spec: object, kinds: Mapping[type, type[CacheKind]]) -> type[CacheKind]:
    for declared in type(spec).__mro__:
        if declared in kinds:
            return kinds[declared]
    raise StartupError(
        f"A layer declares a {type(spec).__name__}, for which no plugin in use has a cache.",
        device.settings.plugins.hint("caches", type(spec).__name__) or "Serve another model.",
    )


def plan_pages(
    device: Device,
    kinds: Mapping[type, type[CacheKind]],
    layers: Mapping[str, CachedLayer],
    stages: Sequence[Sequence[object]],
    stage: int,
) -> tuple[dict[str, Planned], int]:
    """This stage's pages by name, and the engine's block size. It changes and exchanges nothing."""
    owners = {spec: kind_of(device, spec, kinds) for specs in stages for spec in specs}
    made = {kind: kind(device) for kind in owners.values()}
    censuses = {
        kind: Census(
            [[spec for spec in specs if owners[spec] is kind] for specs in stages],
            stage,
            [(made[other], spec) for spec, other in owners.items() if other is not kind],
        )
        for kind in made
    }
    block_size, padding = device.settings.vllm_config.cache_config.block_size, 0
    for kind, census in censuses.items():
        block_size, least = made[kind].fit(census, block_size)
        padding = max(padding, least)
    planned = {}
    for kind, census in censuses.items():
        own = {name: layer for name, layer in layers.items() if owners[layer.cache_spec] is kind}
        for name, page in made[kind].pages(own, census, block_size).items():
            planned[name] = Planned(kind, page, max(padding, sum(page.regions)))
    return planned, block_size


def describe(planned: Planned, config: VllmConfig) -> Any:
    """vLLM's configuration of a layer's cache."""
    page, spec, size = planned.page, planned.page.spec, planned.page.block_size
    cache: Any = config.cache_config
    if isinstance(spec, StateShape):
        state = MambaSpec(
            # With prefix caching a state is kept at block edges. Without it, a request has one.
            block_size=size if cache.enable_prefix_caching else cache.mamba_block_size,
            shapes=tuple(part.shape for part in spec.parts),
            dtypes=tuple(part.dtype for part in spec.parts),
            page_size_padded=planned.bytes,
        )
        return managers.MambaManager.layer_config(
            state,
            enable_prefix_caching=cache.enable_prefix_caching,
            # A block for the state after each draft token, so that rejected ones can be undone.
            num_speculative_blocks=config.num_speculative_tokens,
        )
    window = getattr(spec, "window", None)
    if not isinstance(spec, CacheShape) or spec.token_bytes * size != sum(page.regions):
        spec = CacheShape(1, sum(page.regions) // size, 0, torch.uint8)
    attention = AttentionSpec(
        block_size=size,
        num_kv_heads=spec.heads,
        head_size=spec.key_width,
        head_size_v=spec.value_width,
        dtype=spec.dtype,
        dcp_sharded=window is None or config.parallel_config.decode_context_parallel_size == 1,
        page_size_padded=planned.bytes if planned.bytes > spec.token_bytes * size else None,
    )
    if getattr(page.spec, "holds_encoder_output", False):
        return managers.CrossAttentionManager.layer_config(attention)
    if window is None:
        return managers.FullAttentionManager.layer_config(attention)
    return managers.SlidingWindowManager.layer_config(attention, sliding_window=window)


def keeps_every_token(group: Any) -> bool:
    return issubclass(group.manager_config.manager_cls, managers.FullAttentionManager)


class CacheBuilder(DefaultKVCacheConfigBuilder):
    """vLLM's planner, made to accept a pipeline stage without layers."""

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[Any], num_blocks: int
    ) -> Any:
        plan = super().get_kv_cache_config_from_groups
        if not kv_cache_groups or any(group.layer_names for group in kv_cache_groups):
            return plan(vllm_config, kv_cache_groups, num_blocks)
        # The planner would take several groups without pages for pages of mixed sizes.
        empty = plan(vllm_config, [], num_blocks)
        return replace(empty, num_blocks=num_blocks, kv_cache_groups=kv_cache_groups)

    def _get_pool_bytes_per_block(
        self, vllm_config: VllmConfig, kv_cache_groups: list[Any]
    ) -> int | None:
        # The planner divides by this, and takes the fewest blocks that any stage has room for.
        return None if any(group.layer_names for group in kv_cache_groups) else 1
