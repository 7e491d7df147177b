"""Letting a model's norms and gates wait for a layer that fuses them."""

from typing import Any

from torch import nn
from torch.utils._pytree import tree_map
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

from vllm_cairn import deferred
from vllm_cairn.loading import ModelEdit
from vllm_cairn.settings import Settings
from vllm_cairn_ascend._options import AscendOptions


class Deferring(ModelEdit):
    order = 2000  # So that its hooks go around those of any other edit.

    def __init__(self, settings: Settings) -> None:
        self._fuses = settings.options(AscendOptions).fuses
        self._is_quantized = settings.vllm_config.quant_config is not None
        self._is_wrapped = settings.vllm_config.compilation_config.ir_enable_torch_wrap

    def loaded(self, model: nn.Module) -> None:
        norms = {each for each in model.modules() if isinstance(each, RMSNorm | GemmaRMSNorm)}
        of_heads = {
            norm
            for owner in model.modules()
            for rotary in owner.children()
            if isinstance(rotary, RotaryEmbeddingBase)
            for norm in owner.children()
            if norm in norms and norm.weight.shape == (rotary.head_size,)
        }
        chosen = of_heads if self._fuses("fuse_qknorm_rope") else set()
        if self._is_quantized and self._fuses("fuse_norm_quant"):
            chosen = chosen | (norms - of_heads)
        if self._is_wrapped:  # Norms are then torch's operators, which return only real tensors.
            chosen = set()
        scope = deferred.Scope(
            chosen, self._is_quantized and self._fuses("fusion_ops_gmmswigluquant")
        )

        def enter(*_: object) -> None:
            scope.__enter__()

        def leave(_: object, __: object, output: Any) -> Any:
            try:
                return tree_map(deferred.settled, output)
            finally:
                scope.__exit__(None, None, None)

        model.register_forward_pre_hook(enter, prepend=True)
        model.register_forward_hook(leave, always_call=True)
