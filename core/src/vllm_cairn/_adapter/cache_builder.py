"""vLLM's cache planner, made to accept a pipeline stage without layers."""

import dataclasses
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import KVCacheConfig


class CacheBuilder(DefaultKVCacheConfigBuilder):
    def _get_pool_bytes_per_block(
        self, vllm_config: VllmConfig, kv_cache_groups: list[Any]
    ) -> int | None:
        # The planner divides by this, and takes the fewest blocks that any stage has room for.
        return None if _have_layers(kv_cache_groups) else 1

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[Any], num_blocks: int
    ) -> KVCacheConfig:
        plan = super().get_kv_cache_config_from_groups
        if _have_layers(kv_cache_groups):
            return plan(vllm_config, kv_cache_groups, num_blocks)
        # vLLM 0.34 takes groups without pages for groups whose pages differ.
        empty = plan(vllm_config, [], num_blocks)
        return dataclasses.replace(empty, num_blocks=num_blocks, kv_cache_groups=kv_cache_groups)


def _have_layers(groups: list[Any]) -> bool:
    return any(group.layer_names for group in groups)
