"""The draft model. Its modules have the checkpoints' names."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_cairn import StartupError
from vllm_cairn.adapted import method_config
from vllm_cairn.ops import act_and_mul
from vllm_cairn.parts import Linears
from vllm_cairn_dspark._attention import GroupedAttention, LatentBlockAttention
from vllm_cairn_dspark._config import DraftConfig

_NAMES = WeightsMapper(
    orig_to_new_prefix={
        "t2d": None,
        "context_proj.": "fc.",
        "context_norm.": "hidden_norm.",
        "final_norm.": "norm.",
        "markov_head.": "",
        "confidence_head.proj.": "confidence.",
    },
    orig_to_new_substr={".mlp.": "."},
    orig_to_new_stacked={
        ".k_proj.": (".kv_proj.", "k"),
        ".v_proj.": (".kv_proj.", "v"),
        ".gate_proj.": (".gate_up_proj.", 0),
        ".up_proj.": (".gate_up_proj.", 1),
    },
)


class _Layer(nn.Module):
    def __init__(self, engine: VllmConfig, config: DraftConfig, number: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        attention = LatentBlockAttention if config.is_latent else GroupedAttention
        self.self_attn = attention(config, number, Linears(engine, f"layers.{number}.self_attn"))
        make = Linears(engine, f"layers.{number}.mlp")
        self.gate_up_proj = make.merged("gate_up_proj", hidden, [inner] * 2)
        self.down_proj = make.row_parallel("down_proj", inner, hidden)
        self.input_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(hidden, config.rms_norm_eps)

    def forward(self, positions: Tensor, x: Tensor, residual: Tensor | None) -> Any:
        if residual is None:
            x, residual = self.input_layernorm(x), x
        else:
            x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x), residual)
        return self.down_proj(act_and_mul(self.gate_up_proj(x)[0], "silu"))[0], residual


class DFlashModel(nn.Module):
    speculator_config_class = method_config("dflash")

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = self.config = DraftConfig(vllm_config)
        hidden, vocabulary = config.hidden_size, config.vocab_size
        own_vocabulary = config.get("draft_vocab_size", vocabulary)
        make = Linears(vllm_config, "")
        self.embed_tokens = VocabParallelEmbedding(vocabulary, hidden)
        self.fc = make.replicated("fc", config.taps * config.target_width, hidden)
        self.hidden_norm, self.norm = (RMSNorm(hidden, config.rms_norm_eps) for _ in range(2))
        layers = range(config.num_hidden_layers)
        self.layers: Any = nn.ModuleList(_Layer(vllm_config, config, number) for number in layers)
        self.lm_head = ParallelLMHead(own_vocabulary, hidden)
        self.logits_processor = LogitsProcessor(
            own_vocabulary, scale=config.get("logit_scale", 1.0)
        )

        self.d2t = None
        if own_vocabulary < vocabulary:
            self.d2t = nn.Parameter(torch.empty(own_vocabulary, dtype=torch.int64), False)
        self.markov_w1 = self.confidence = None
        if rank := config.get("markov_rank", 0):
            self.markov_w1 = nn.Embedding(vocabulary, rank)
            self.markov_w2 = make.replicated("markov_w2", rank, own_vocabulary)
        if config.get("enable_confidence_head"):
            width = hidden + rank * bool(config.get("confidence_head_with_markov"))
            self.confidence = Linears(vllm_config, "", bias=True).replicated("confidence", width, 1)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=_NAMES)

    def target_tokens(self) -> Tensor | None:
        """The target's token for each of the draft's, if it has fewer."""
        if self.d2t is None:
            return None
        tokens = self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)
        if tokens.min() < 0 or tokens.max() >= self.config.vocab_size:
            raise StartupError(
                "The draft's tensor d2t names tokens that the model lacks.",
                "Use a draft that was made for this model.",
            )
        return tokens

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.embed_tokens(input_ids)

    def remember(self, positions: Tensor, taps: Tensor) -> Tensor:
        """Put the target's states into every layer's cache. A pass needs some result."""
        context: Tensor = self.hidden_norm(self.fc(taps)[0])
        for layer in self.layers:
            layer.self_attn.remember(positions, context)
        return context[:, :1]

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:
        x, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            x, residual = layer(positions, x, residual)
        return self.norm(x, residual)[0]

    def compute_logits(self, hidden_states: Tensor) -> Any:
        """Over the draft's own vocabulary."""
        return self.logits_processor(self.lm_head, hidden_states)


class DSparkModel(DFlashModel):
    speculator_config_class = method_config("dspark")
