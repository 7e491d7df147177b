"""vLLM's description of a layer's cache, which differs between 0.34 and 0.35."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from vllm_cairn.caches import CacheShape

# 0.35 pairs a plain spec with its manager. 0.34 has a spec class for each kind of cache.
_HAS_LAYER_CONFIGS = hasattr(managers.FullAttentionManager, "layer_config")


def describe(shape: CacheShape, config: VllmConfig) -> Any:
    interface: Any = kv_cache_interface
    page: dict[str, Any] = {
        "block_size": config.cache_config.block_size,
        "num_kv_heads": shape.heads,
        "head_size": shape.key_width,
        "head_size_v": shape.value_width,
        "dtype": shape.dtype,
    }
    if _HAS_LAYER_CONFIGS:
        spec = interface.AttentionSpec(**page)
        if shape.window is None:
            return managers.FullAttentionManager.layer_config(spec)
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=shape.window)
    if shape.window is None:
        return interface.FullAttentionSpec(**page)
    return interface.SlidingWindowSpec(**page, sliding_window=shape.window)


def block_size_of(group: Any) -> int:
    return int((group if _HAS_LAYER_CONFIGS else group.kv_cache_spec).block_size)
