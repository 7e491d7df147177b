"""The attention backend through which vLLM's layers reach an attention plugin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from vllm_cairn.attention import Attention, AttentionShape, as_attention
from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings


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

    # What a model asks of the backend that it picks for values narrower than its keys.

    @staticmethod
    def is_supported_on_current_device(**_: object) -> bool:
        return True

    @staticmethod
    def set_head_size_v(_: int) -> None:
        """The layer has it too."""


register_backend(AttentionBackendEnum.FLASH_ATTN_DIFFKV, f"{__name__}.CairnBackend")


class _NoMetadata(AttentionMetadataBuilder[Any]):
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
        extras["kv_cache_dtype"] = kv_cache_dtype != "auto" and kv_cache_dtype
        self.extras = {k: v for k, v in extras.items() if v is not None and v is not False}
        self.slopes = None if alibi_slopes is None else tuple(alibi_slopes)
        self.source = kv_sharing_target_layer_name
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


def attach_attention(settings: Settings, replacements: Mapping[str, type]) -> None:
    """Give each attention layer of the model just built the provider that is best for it."""
    from vllm.model_executor.layers.attention import Attention as VllmAttention
    from vllm.model_executor.layers.attention import EncoderOnlyAttention

    plugins, offers = settings.plugins, list(settings.plugins.call("cairn_attention"))
    layers = settings.vllm_config.compilation_config.static_forward_context
    for layer in layers.values():
        if type(layer) in replacements.values() or type(layer).__name__ in replacements:
            continue
        if not isinstance(impl := getattr(layer, "impl", None), CairnImpl):
            raise _unsupported(type(layer).__name__, None)
        extras = dict(impl.extras)
        if type(layer) not in (VllmAttention, EncoderOnlyAttention):
            extras[type(layer).__name__] = layer  # It masks or caches in a way of its own.
        if not settings.is_draft and _sees_whole_images(layer, settings.vllm_config.model_config):
            extras["use_mm_prefix"] = True
        shape = AttentionShape(
            *(impl.num_heads, impl.num_kv_heads, impl.head_size, layer.head_size_v),
            *(impl.scale, settings.dtype, layer.sliding_window, impl.soft_cap),
            alibi_slopes=impl.slopes,
            sinks=extras.pop("sinks", None),
            kv_source=layers[impl.source].impl.attention if impl.source else None,
            extras=extras,
        )
        kind = getattr(layer.attn_type, "value", layer.attn_type)
        takers = [(p, own[kind]) for p, own in offers if kind in own and _takes(own[kind], shape)]
        variants = " and ".join(sorted(shape.variants))
        what = f"'{kind}' attention" + f" with {variants}" * bool(variants)
        if (maker := plugins.best(takers, what)) is None:
            hints = (plugins.hint("attention", name) for name in sorted(shape.variants) or [kind])
            raise _unsupported(what, next(filter(None, hints), None))
        impl.attention = maker(shape)


def _sees_whole_images(layer: Any, model: Any) -> bool:
    # 0.35 sets `use_mm_prefix` on the layers without a window too, and takes it back in each step.
    windows_only = getattr(model.hf_text_config, "use_bidirectional_attention", None) == "vision"
    is_asked = model.is_mm_prefix_lm and getattr(layer, "use_mm_prefix", False)
    return bool(is_asked and (layer.sliding_window or not windows_only))


def _takes(maker: Any, shape: AttentionShape) -> bool:
    """A maker may be a plain function, which takes plain attention."""
    is_supported = shape.variants <= set(getattr(maker, "supports", ()))
    return is_supported and getattr(maker, "accepts", Attention.accepts)(shape)


def _unsupported(what: str, remedy: str | None) -> StartupError:
    cause = f"The model uses {what}, which no plugin in use implements."
    return StartupError(cause, remedy or "Serve another model.")
