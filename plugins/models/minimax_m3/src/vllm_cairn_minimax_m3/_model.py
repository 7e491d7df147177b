"""The language model, and the names of its tensors."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models import utils
from vllm.sequence import IntermediateTensors

from vllm_cairn_minimax_m3._layers import Layer


def names(own: dict[str, str | None]) -> utils.WeightsMapper:
    """From MiniMax's names and transformers', after a class's `own` changes."""
    renamed = {
        ".block_sparse_moe.e_score": ".mlp.gate.e_score",
        ".block_sparse_moe.": ".mlp.",
        ".indexer.": ".index_",
    }
    stacked: dict[str, Any] = {f".{part}_proj.": (".qkv_proj.", part) for part in "qkv"}
    stacked |= {".gate_proj.": (".gate_up_proj.", 0), ".up_proj.": (".gate_up_proj.", 1)}
    return utils.WeightsMapper(
        orig_to_new_prefix={"language_model.": ""},
        orig_to_new_substr=own | renamed,
        orig_to_new_stacked=stacked,
    )


class WithHead(nn.Module):
    """What the model and its MTP draft share."""

    hf_to_vllm_mapper: utils.WeightsMapper
    packed_modules_mapping = {  # noqa: RUF012
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, config: Any, has_head: bool) -> None:
        super().__init__()
        sizes = config.vocab_size, config.hidden_size
        self.lm_head: Any = ParallelLMHead(*sizes) if has_head else utils.PPMissingLayer()
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return utils.AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)


class MiniMaxForCausalLM(WithHead):
    supports_pp = True
    hf_to_vllm_mapper = names({".mtp.": None})

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config, stage = vllm_config.model_config.hf_text_config, get_pp_group()
        super().__init__(config, stage.is_last_rank)

        def layer(prefix: str) -> Layer:
            number = utils.extract_layer_index(prefix)
            is_sparse = config.layer_types[number] != "full_attention"
            has_experts = config.mlp_layer_types[number] == "sparse"
            return Layer(config, vllm_config, prefix, is_sparse, has_experts)

        self._is_last: bool = stage.is_last_rank
        is_tied, hidden = self._is_last and config.tie_word_embeddings, config.hidden_size
        self.model: Any = nn.Module()
        self.model.embed_tokens = self.model.norm = utils.PPMissingLayer()
        if stage.is_first_rank or is_tied:
            self.model.embed_tokens = VocabParallelEmbedding(config.vocab_size, hidden)
        self._start, self._stop, self.model.layers = utils.make_layers(
            config.num_hidden_layers, layer, utils.maybe_prefix(prefix, "model.layers")
        )
        if self._is_last:
            self.model.norm = GemmaRMSNorm(hidden, config.rms_norm_eps)
        if is_tied:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self._inputs = utils.make_empty_intermediate_tensors_factory(["x", "rest"], hidden)

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> Any:
        return self._inputs(batch_size, dtype, device)

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        if intermediate_tensors is None:
            x = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
            rest: Any = None
        else:
            x, rest = intermediate_tensors["x"], intermediate_tensors["rest"]
        for layer in self.model.layers[self._start : self._stop]:
            x, rest = layer(positions, x, rest)
        if self._is_last:
            return self.model.norm(x, rest)[0]
        return IntermediateTensors({"x": x, "rest": rest})
