"""Latent attention in vLLM's Transformers backend, whose layer no registry replaces."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

from vllm_cairn.loading import ModelEdit
from vllm_cairn.settings import Settings
from vllm_cairn_mla.attention import LatentAttention, LatentShape


class Attention(nn.Module):
    """The model has projected and rotated what it is given."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self._widths = own.qk_nope_head_dim, own.qk_rope_head_dim
        self.v_head_dim = own.v_head_dim
        shape = LatentShape(
            own.num_heads, own.kv_lora_rank, *self._widths, own.v_head_dim, own.scale
        )
        self.attention = LatentAttention(shape, own.kv_b_proj)

    def forward(self, query: Tensor, latent: Tensor, key: Tensor, **_: object) -> Any:
        return self.attention(*query.split(self._widths, dim=-1), latent[:, None], key).flatten(1)


@register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM)
class NoPrefill:
    """vLLM's layer would import a GPU's kernels for prompts as it is built."""

    def __init__(self, **_: object) -> None:
        pass

    @staticmethod
    def validate_configuration(*_: object) -> list[str]:
        return []


class SwapAttention(ModelEdit):
    order = -1000  # The other edits must find the layers.

    def __init__(self, settings: Settings) -> None:
        settings.vllm_config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM

    def built(self, model: nn.Module) -> None:
        for name, layer in list(model.named_modules()):
            if type(layer) is MLAAttention:
                model.set_submodule(name, Attention(layer))
