"""vLLM's description of a layer's cache, which differs between 0.34 and 0.35."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from vllm_cairn.caches import CacheShape
from vllm_cairn.states import StatePart

# 0.35 pairs a plain spec with its manager. 0.34 has a spec class for each kind of cache.
_HAS_LAYER_CONFIGS = hasattr(managers.FullAttentionManager, "layer_config")


def describe(shape: CacheShape, page_bytes: int, block_size: int) -> Any:
    interface: Any = kv_cache_interface
    page: dict[str, Any] = {
        "block_size": block_size,
        "num_kv_heads": shape.heads,
        "head_size": shape.key_width,
        "head_size_v": shape.value_width,
        "dtype": shape.dtype,
    }
    if page_bytes > shape.token_bytes * block_size:
        page["page_size_padded"] = page_bytes
    if _HAS_LAYER_CONFIGS:
        spec = interface.AttentionSpec(**page)
        if shape.window is None:
            return managers.FullAttentionManager.layer_config(spec)
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=shape.window)
    if shape.window is None:
        return interface.FullAttentionSpec(**page)
    return interface.SlidingWindowSpec(**page, sliding_window=shape.window)


def describe_state(parts: Sequence[StatePart], page_bytes: int, config: VllmConfig) -> Any:
    """With prefix caching a state is kept at block edges. Without it, a request has one block."""
    interface: Any = kv_cache_interface
    cache: Any = config.cache_config
    page = {
        "block_size": cache.block_size if cache.enable_prefix_caching else cache.mamba_block_size,
        "shapes": tuple(part.shape for part in parts),
        "dtypes": tuple(part.dtype for part in parts),
        "page_size_padded": page_bytes,
    }
    # A block for the state after each draft token, so that rejected ones can be rolled back.
    spare = config.num_speculative_tokens
    if _HAS_LAYER_CONFIGS:
        return managers.MambaManager.layer_config(
            interface.MambaSpec(**page),
            enable_prefix_caching=cache.enable_prefix_caching,
            num_speculative_blocks=spare,
        )
    mode = "align" if cache.enable_prefix_caching else "none"
    return interface.MambaSpec(**page, mamba_cache_mode=mode, num_speculative_blocks=spare)


def block_size_of(group: Any) -> int:
    return int((group if _HAS_LAYER_CONFIGS else group.kv_cache_spec).block_size)


def keeps_every_token(group: Any) -> bool:
    if _HAS_LAYER_CONFIGS:
        return issubclass(group.manager_config.manager_cls, managers.FullAttentionManager)
    interface: Any = kv_cache_interface
    return not isinstance(group.kv_cache_spec, interface.MambaSpec | interface.SlidingWindowSpec)
