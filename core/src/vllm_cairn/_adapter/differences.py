"""Parts of vLLM's layers that plugins meet, and that change between its releases."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.v1.attention.backend import AttentionBackend


def guards_fp16(options: Mapping[str, Any], has_shared_experts: bool = True) -> bool:
    """Whether a model keeps its fp16 residual divided by the scale of its routed experts.

    `options` are the arguments of its `MoERunner`. Shared experts make no difference.
    """
    return options.get("routed_scale_mode") is RoutedScaleMode.OUTPUT_FP16_GUARD


class CacheHolder(AttentionLayerBase):
    """A layer in which a KV connector finds a cache that exists already."""

    def __init__(self, cache: Tensor, backend: type[AttentionBackend]) -> None:
        self.kv_cache = cache
        self._backend = backend

    def get_attn_backend(self) -> type[AttentionBackend]:
        return self._backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> None:
        """It needs no other."""
