"""The decoder, and the names of the published tensors."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_cairn_kimi_k3._attention import DeltaAttention, GatedLatentAttention
from vllm_cairn_kimi_k3._config import KimiConfig
from vllm_cairn_kimi_k3._feed_forward import Mixture, Mlp
from vllm_cairn_kimi_k3._residuals import Entrance, Stream


class _Layer(nn.Module):
    def __init__(self, config: KimiConfig, engine: VllmConfig, prefix: str, number: int) -> None:
        super().__init__()
        attention = DeltaAttention if config.recurrent[number] else GatedLatentAttention
        self.self_attn = attention(config, engine, f"{prefix}.self_attn")
        self.mlp = (
            Mixture(config, engine, f"{prefix}.block_sparse_moe")
            if config.sparse[number]
            else Mlp(config, engine, f"{prefix}.mlp", config.intermediate_size)
        )
        period = config.attn_res_block_size
        self.before_attention = Entrance(config, banks=bool(period) and number % period == 0)
        self.before_mlp = Entrance(config)

    def forward(self, stream: Stream) -> None:
        stream.update = self.self_attn(self.before_attention(stream))
        stream.update = self.mlp(self.before_mlp(stream))


class _Decoder(nn.Module):
    def __init__(self, config: KimiConfig, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        layers, period = config.num_hidden_layers, config.attn_res_block_size
        self._bank_size = -(-layers // period) if period else 0
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            _Layer(config, engine, f"{prefix}.layers.{number}", number) for number in range(layers)
        )
        self.before_head = Entrance(config)

    def forward(self, embeddings: Tensor) -> Any:
        stream = Stream(embeddings, embeddings.new_empty(self._bank_size, *embeddings.shape))
        for layer in self.layers:
            layer(stream)
        return self.before_head(stream)


# The names of each entrance's norm and attention residual. The mapper applies them in this order.
_ENTRANCES = {
    "before_head": ("norm", "output_attn_res"),
    "before_attention": ("input_layernorm", "self_attention_res"),
    "before_mlp": ("post_attention_layernorm", "mlp_res"),
}


def _names(config: KimiConfig) -> WeightsMapper:
    renamed: dict[str, str | None] = {".block_sparse_moe.": ".mlp."}
    for entrance, (norm, mixing) in _ENTRANCES.items():
        renamed[f".{norm}.weight"] = f".{entrance}.norm.weight"
        renamed[f".{mixing}_norm.weight"] = f".{entrance}.key_scale"
        renamed[f".{mixing}_proj.weight"] = f".{entrance}.query"
    stacked = {".gate_proj.": (".gate_up_proj.", 0), ".up_proj.": (".gate_up_proj.", 1)}
    for layer in (number for number, is_kda in enumerate(config.recurrent) if is_kda):
        for shard, letter in enumerate("qkv"):
            at = f".layers.{layer}.self_attn"
            stacked[f"{at}.{letter}_proj."] = f"{at}.qkv_proj.", shard
    return WeightsMapper(
        orig_to_new_prefix={"language_model.": "", "vision_tower.": None, "mm_projector.": None},
        orig_to_new_substr=renamed,
        orig_to_new_stacked=stacked,
    )


class KimiForCausalLM(nn.Module):
    """Text only: K3's vision tower is not loaded, and vLLM refuses requests with images."""

    is_hybrid = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = self._config = KimiConfig(vllm_config.model_config.hf_text_config)
        self.model = _Decoder(config, vllm_config, f"{prefix}.model".lstrip("."))
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: object = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        return self.model(
            self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        )

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=_names(self._config))
