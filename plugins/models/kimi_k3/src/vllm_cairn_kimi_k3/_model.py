"""The decoder, and the names of the published tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    WeightsMapper,
    extract_layer_index,
    make_layers,
)
from vllm.sequence import IntermediateTensors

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
    """This pipeline stage's part of it."""

    def __init__(self, config: KimiConfig, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        self._config, stage = config, get_pp_group()
        self._is_last: bool = stage.is_last_rank
        self.embed_tokens: Any = PPMissingLayer()
        if stage.is_first_rank or (self._is_last and config.tie_word_embeddings):
            self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.embedded = nn.Identity()  # For a tap, since media do not pass through the table.
        self._start, self._stop, self.layers = make_layers(
            config.num_hidden_layers,
            lambda prefix: _Layer(config, engine, prefix, extract_layer_index(prefix)),
            f"{prefix}.layers",
        )
        self.before_head = Entrance(config) if self._is_last else PPMissingLayer()

    def forward(self, running: Tensor, earlier: Tensor | None) -> Any:
        """`earlier` is the bank of the stages before, as [tokens, entries, width]."""
        stream = Stream(running, running.new_empty(self._banked(self._stop), *running.shape))
        if earlier is not None:
            stream.banked = earlier.shape[1]
            stream.bank[: stream.banked] = earlier.transpose(0, 1)
        for layer in self.layers[self._start : self._stop]:
            layer(stream)
        if self._is_last:
            return self.before_head(stream)
        return IntermediateTensors({"running": stream.total(), "bank": stream.bank.transpose(0, 1)})

    def tap(self, number: int, materialized: bool, keep: Callable[[Tensor], None]) -> bool:
        """At a cut, a mixed tap is the next stage's, which has the weights that mix it."""
        own = range(self._start, self._stop)
        if materialized and self._config.attn_res_block_size:
            at_head = self._is_last and number == len(self.layers)
            if not (at_head or number in own):
                return False
            entrance: Any = self.before_head if at_head else self.layers[number].before_attention
            entrance.taps.append(keep)
        elif number == 0 and get_pp_group().is_first_rank:
            self.embedded.register_forward_hook(lambda _, __, embedded: keep(embedded))
        elif number - 1 in own:
            layer = self.layers[number - 1]
            layer.register_forward_hook(lambda _, inputs, __: keep(inputs[0].total()))
        else:
            return False
        return True

    def inputs(self, batch_size: int, dtype: torch.dtype, device: torch.device) -> Any:
        running = torch.zeros(batch_size, self._config.hidden_size, dtype=dtype, device=device)
        bank = running.new_zeros(batch_size, self._banked(self._start), running.shape[1])
        return IntermediateTensors({"running": running, "bank": bank})

    def _banked(self, layers: int) -> int:
        period = self._config.attn_res_block_size
        return -(-layers // period) if period else 0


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
        orig_to_new_prefix={"language_model.": ""},
        orig_to_new_substr=renamed,
        orig_to_new_stacked=stacked,
    )


class KimiForCausalLM(nn.Module, SupportsLoRA):
    is_hybrid = True
    supports_pp = True
    takes_empty_stages = True
    packed_modules_mapping = {  # noqa: RUF012
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = KimiConfig(vllm_config.model_config.hf_text_config)
        self.hf_to_vllm_mapper = _names(config)
        self.model = _Decoder(config, vllm_config, f"{prefix}.model".lstrip("."))
        self.lm_head: Any = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
            if config.tie_word_embeddings:
                self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> Any:
        return self.model.inputs(batch_size, dtype, device)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        if intermediate_tensors is not None:
            return self.model(intermediate_tensors["running"], intermediate_tensors["bank"])
        embedded = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.model(self.model.embedded(embedded), None)

    def tap(self, layer: int, materialized: bool, keep: Callable[[Tensor], None]) -> bool:
        return self.model.tap(layer, materialized, keep)

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)
