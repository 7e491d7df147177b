"""The class that vLLM builds: one pipeline stage's part of the model."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    WeightsMapper,
    make_layers,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors

from ._layers import Layer

# The checkpoint has three matrices where a layer has one.
_NAMES = WeightsMapper(orig_to_new_stacked={f".{part}.": (".qkv.", part) for part in "qkv"})


class CausalLM(nn.Module):
    supports_pp = True
    packed_modules_mapping: ClassVar = {"qkv": ["q", "k", "v"]}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config, stage = vllm_config.model_config.hf_config, get_pp_group()
        self._width, self._is_last = config.hidden_size, stage.is_last_rank

        # The loader skips the weights of a PPMissingLayer, which are another stage's.
        self.embed_tokens = PPMissingLayer()
        if stage.is_first_rank:
            self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self._start, self._stop, self.layers = make_layers(
            config.num_hidden_layers,
            lambda prefix: Layer(vllm_config, prefix),
            maybe_prefix(prefix, "layers"),
        )
        self.norm, self.lm_head = PPMissingLayer(), PPMissingLayer()
        if stage.is_last_rank:
            self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        """What this stage gets from the one before."""
        hidden = torch.zeros(batch_size, self._width, dtype=dtype, device=device)
        return IntermediateTensors({"hidden": hidden})

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        if intermediate_tensors is not None:
            hidden = intermediate_tensors["hidden"]
        else:
            hidden = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        for layer in self.layers[self._start : self._stop]:
            hidden = layer(positions, hidden)
        return self.norm(hidden) if self._is_last else IntermediateTensors({"hidden": hidden})

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=_NAMES)
