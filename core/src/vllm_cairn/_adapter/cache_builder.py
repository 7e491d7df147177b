"""vLLM's cache planner, made to accept a pipeline stage without layers."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder


class CacheBuilder(DefaultKVCacheConfigBuilder):
    def _get_pool_bytes_per_block(
        self, vllm_config: VllmConfig, kv_cache_groups: list[Any]
    ) -> int | None:
        # The planner divides by this, and takes the fewest blocks that any stage has room for.
        return None if any(group.layer_names for group in kv_cache_groups) else 1
