"""The drafts that a checkpoint may have under `mtp.`. They borrow what tables they lack."""

from collections.abc import Iterable
from typing import Any

import attrs
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_cairn.parts import Linears
from vllm_cairn_deepseek_v4 import _names
from vllm_cairn_deepseek_v4._config import DeepseekConfig, LayerPlan
from vllm_cairn_deepseek_v4._layers import Exit, Flow, Layer, streams_of

# The tables, under the names by which the drafter knows them.
_HEADS = {
    "embed": "embed_tokens",
    "emb.tok_emb": "embed_tokens",
    "head": "lm_head",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "markov_head.embed": "markov_w1",
    "markov_head.head": "markov_w2",
    "confidence_head.proj": "confidence",
}


class _Draft(nn.Module):
    def __init__(self, engine: VllmConfig) -> None:
        super().__init__()
        spec: Any = engine.speculative_config
        config = self._config = DeepseekConfig(spec.target_model_config.hf_text_config)
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.exit = Exit(config)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def _add_layers(self, engine: VllmConfig, plan: LayerPlan, count: int) -> None:
        made = (Layer(self._config, plan, engine, f"mtp.{number}") for number in range(count))
        self.mtp: Any = nn.ModuleList(made)

    def _run(self, flow: Flow) -> Flow:
        for layer in self.mtp:
            layer(flow)
        return flow

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.embed_tokens(input_ids)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return _names.load(self, weights, self._place_of)

    def _place_of(self, name: str) -> str | None:
        """What all the layers share is stored with one of them."""
        if not name.startswith("mtp."):
            return None
        rest = name.split(".", 2)[2]
        module, _, last = rest.rpartition(".")
        if rest.startswith(("hc_head_", "norm.")):
            return f"exit.{rest}"
        if module in _HEADS:
            return f"{_HEADS[module]}.{last}" if getattr(self, _HEADS[module], True) else None
        return rest if module in self._modules else name


class Predictor(_Draft):
    """MTP: from a position's streams and the next token, the next streams."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config)
        config, make = self._config, Linears(vllm_config, "mtp.0")
        hidden = config.hidden_size
        self.feature_width = config.hc_mult * hidden
        self.enorm, self.hnorm = (RMSNorm(hidden, config.rms_norm_eps) for _ in "eh")
        self.e_proj, self.h_proj = (make.replicated(f"{x}_proj", hidden, hidden) for x in "eh")
        self._add_layers(vllm_config, config.plain, 1)

    def forward(self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor) -> Tensor:
        # As in vLLM's class, the first position gets no token.
        embedded = self.enorm(self.embed_tokens(input_ids) * (positions > 0)[:, None])
        earlier = self.h_proj(self.hnorm(hidden_states.reshape(-1, embedded.shape[1])))[0]
        streams = earlier.unflatten(0, (len(embedded), -1)) + self.e_proj(embedded)[0][:, None]
        return self._run(Flow(input_ids, positions, streams)).streams.flatten(1)

    def compute_logits(self, hidden_states: Tensor) -> Any:
        streams = hidden_states.unflatten(1, (self._config.hc_mult, -1))
        return self.logits_processor(self.lm_head, self.exit(streams))


class BlockPredictor(_Draft):
    """DSpark, in the form that vllm-cairn-dspark drives."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config)
        config = self._config
        hidden, rank = config.hidden_size, config.dspark_markov_rank
        taps = len(config.dspark_target_layer_ids) * hidden
        self.main_proj = Linears(vllm_config, "mtp.0").replicated("main_proj", taps, hidden)
        self.main_norm = RMSNorm(hidden, config.rms_norm_eps)
        plan = attrs.evolve(
            config.plain,
            experts=config.get("dspark_n_routed_experts") or config.plain.experts,
            top_k=config.get("dspark_num_experts_per_tok") or config.plain.top_k,
            block=vllm_config.num_speculative_tokens,
        )
        # V4's num_nextn_predict_layers does not count these.
        listed = config.get("num_nextn_predict_layers") if config.is_v41 else None
        self._add_layers(vllm_config, plan, config.get("n_mtp_layers") or listed or 3)
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = ReplicatedLinear(rank, config.vocab_size, bias=False)
        self.confidence = None
        if config.get("enable_confidence_head", True):
            self.confidence = ReplicatedLinear(hidden + rank, 1, bias=False)

    def target_tokens(self) -> None:
        """It has the whole vocabulary."""

    def remember(self, positions: Tensor, taps: Tensor) -> Tensor:
        context: Tensor = self.main_norm(self.main_proj(taps)[0])
        for layer in self.mtp:
            layer.attn.remember(context, positions)
        return context[:, :1]

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        streams = streams_of(self._config, self.embed_tokens(input_ids))
        flow = self._run(Flow(input_ids, positions, streams))
        return self.exit.joined(flow.streams, flow.weights)

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.logits_processor(self.lm_head, self.exit.norm(hidden_states))
