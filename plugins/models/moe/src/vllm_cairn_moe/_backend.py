"""What takes the place of the expert layers in vLLM's Transformers backend."""

from typing import Any

from torch import Tensor
from vllm.model_executor.models.transformers.moe import (
    TransformersMoERunner,
    TransformersRoutedExperts,
)

from vllm_cairn_moe._vllm import Layer, Routed


class _Routed(Routed, TransformersRoutedExperts):
    pass


class _RoutedAlready(Layer, TransformersMoERunner):
    """Where vLLM has left a block's router and shared experts to transformers."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, **_: Any
    ) -> Tensor:
        return self._answer(hidden_states, topk_weights.float(), topk_ids.int(), None)


REPLACEMENTS: dict[str, type] = {
    "TransformersMoERunner": _RoutedAlready,
    "TransformersRoutedExperts": _Routed,
}
