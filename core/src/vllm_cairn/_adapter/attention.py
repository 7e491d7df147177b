"""The attention backend through which vLLM's layers reach an attention plugin."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl

from vllm_cairn._compose import composition
from vllm_cairn.attention import Attention, AttentionShape, as_attention
from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings

_PACKAGES = {"decoder": "vllm-cairn-paged", "encoder_only": "vllm-cairn-pooling"}


class CairnBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[CairnImpl]:
        return CairnImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return _NoMetadata


class _NoMetadata:
    """Cairn keeps a PageIndex instead. vLLM's variants of attention only subclass this."""


class CairnImpl(AttentionImpl[Any]):
    attention: Attention

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        extras |= {"ALiBi": alibi_slopes, "another layer's cache": kv_sharing_target_layer_name}
        for name, value in extras.items():
            if value is not None and value is not False:
                raise _unsupported(name)
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.soft_cap = logits_soft_cap or None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        as_attention(self.attention.attend, query, key, value, output)
        return output


def attach_attention(settings: Settings, replacements: Collection[type]) -> dict[str, Attention]:
    """Give each attention layer of the model just built its plugin. Returns them by layer name."""
    from vllm.model_executor.layers.attention import Attention as VllmAttention
    from vllm.model_executor.layers.attention import EncoderOnlyAttention

    makers = composition.current().roles("cairn_attention", "'{}' attention")
    attentions = {}
    for name, layer in settings.vllm_config.compilation_config.static_forward_context.items():
        if type(layer) in replacements:
            continue
        # A subclass masks or caches in a way of its own, which the shape below cannot express.
        if type(layer) not in (VllmAttention, EncoderOnlyAttention):
            raise _unsupported(type(layer).__name__)
        kind = getattr(layer.attn_type, "value", layer.attn_type)
        if kind not in makers:
            raise StartupError(
                f"The model needs '{kind}' attention, which no plugin in use provides.",
                composition.how_to_get(_PACKAGES[kind])
                if kind in _PACKAGES
                else "Serve another model.",
            )
        impl = layer.impl
        shape = AttentionShape(
            heads=impl.num_heads,
            kv_heads=impl.num_kv_heads,
            key_width=impl.head_size,
            value_width=layer.head_size_v,
            scale=impl.scale,
            dtype=settings.dtype,
            window=layer.sliding_window,
            soft_cap=impl.soft_cap,
        )
        attentions[name] = impl.attention = makers[kind](shape)
    return attentions


def _unsupported(what: str) -> StartupError:
    return StartupError(
        f"The model uses {what}, which no plugin in use implements.",
        "Serve another model.",
    )
