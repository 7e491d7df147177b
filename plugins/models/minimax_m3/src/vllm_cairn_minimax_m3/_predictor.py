"""The MTP layer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cairn import StartupError
from vllm_cairn.parts import Linears
from vllm_cairn_minimax_m3._layers import Layer
from vllm_cairn_minimax_m3._model import WithHead, names

_OWN = "model.mtp.layers.0"


class Predictor(WithHead):
    hf_to_vllm_mapper = names({})

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        spec: Any = vllm_config.speculative_config
        config = spec.draft_model_config.hf_text_config
        super().__init__(config, has_head=True)
        hidden, self._folder = config.hidden_size, spec.draft_model_config.model
        norms = "enorm", "hnorm", "final_layernorm"
        own = nn.ModuleDict({name: GemmaRMSNorm(hidden, config.rms_norm_eps) for name in norms})
        own["eh_proj"] = Linears(vllm_config, _OWN).replicated("eh_proj", 2 * hidden, hidden)
        own["transformer_layer"] = Layer(
            config, vllm_config, f"{_OWN}.transformer_layer", is_sparse=True, has_experts=True
        )
        self.model: Any = nn.Module()
        self.model.embed_tokens = VocabParallelEmbedding(config.vocab_size, hidden)
        self.model.mtp = nn.ModuleDict({"layers": nn.ModuleList([own])})

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor) -> Any:
        """The state for the head, and that for the next draft, which is not normed."""
        own = self.model.mtp.layers[0]
        embedded = self.embed_input_ids(input_ids).masked_fill(positions[:, None] == 0, 0)
        mixed = own.eh_proj(torch.cat([own.enorm(embedded), own.hnorm(hidden_states)], dim=1))[0]
        return own.final_layernorm(*own.transformer_layer(positions, mixed, None))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        parts = f"{_OWN}.", "model.embed_tokens.", "lm_head."
        loaded = super().load_weights(
            each for each in weights if each[0].removeprefix("language_model.").startswith(parts)
        )
        if not any(name.startswith(_OWN) for name in loaded):
            raise StartupError(
                f"{self._folder} has no MTP layer.",
                'Give the folder of one as "model" in --speculative-config, or use eagle3.',
            )
        return loaded
