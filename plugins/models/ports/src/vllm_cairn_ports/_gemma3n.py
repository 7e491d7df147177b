"""Gemma 3n's text model, whose class in vLLM leaves out each layer's embeddings."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.gemma3n import Gemma3nForCausalLM


class Gemma3n(Gemma3nForCausalLM):
    requires_raw_input_tokens = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    def forward(self, input_ids: Any, positions: Tensor, **others: Any) -> Any:
        own = self.model.get_per_layer_input_embeddings(input_ids)
        by_layer = own.unflatten(1, (self.config.num_hidden_layers, -1))
        return super().forward(input_ids, positions, per_layer_inputs=by_layer, **others)
