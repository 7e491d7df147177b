"""vLLM's description of a layer's cache."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from vllm_cairn.caches import CacheShape
from vllm_cairn.states import StatePart


def describe(shape: CacheShape, page_bytes: int, block_size: int) -> Any:
    page: dict[str, Any] = {
        "block_size": block_size,
        "num_kv_heads": shape.heads,
        "head_size": shape.key_width,
        "head_size_v": shape.value_width,
        "dtype": shape.dtype,
    }
    if page_bytes > shape.token_bytes * block_size:
        page["page_size_padded"] = page_bytes
    spec = AttentionSpec(**page)
    if shape.window is None:
        return managers.FullAttentionManager.layer_config(spec)
    return managers.SlidingWindowManager.layer_config(spec, sliding_window=shape.window)


def describe_state(parts: Sequence[StatePart], page_bytes: int, config: VllmConfig) -> Any:
    """With prefix caching a state is kept at block edges. Without it, a request has one block."""
    cache: Any = config.cache_config
    spec = MambaSpec(
        block_size=cache.block_size if cache.enable_prefix_caching else cache.mamba_block_size,
        shapes=tuple(part.shape for part in parts),
        dtypes=tuple(part.dtype for part in parts),
        page_size_padded=page_bytes,
    )
    return managers.MambaManager.layer_config(
        spec,
        enable_prefix_caching=cache.enable_prefix_caching,
        # A block for the state after each draft token, so that rejected ones can be rolled back.
        num_speculative_blocks=config.num_speculative_tokens,
    )


def keeps_every_token(group: Any) -> bool:
    return issubclass(group.manager_config.manager_cls, managers.FullAttentionManager)
