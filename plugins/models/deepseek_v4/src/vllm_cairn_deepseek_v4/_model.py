"""The language model, or this pipeline stage's part of it."""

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
from vllm.model_executor.models.utils import PPMissingLayer, extract_layer_index, make_layers
from vllm.sequence import IntermediateTensors

from vllm_cairn_deepseek_v4 import _names
from vllm_cairn_deepseek_v4._config import DeepseekConfig
from vllm_cairn_deepseek_v4._layers import Exit, Flow, Layer, streams_of


class DeepseekForCausalLM(nn.Module, SupportsLoRA):
    supports_pp = True
    packed_modules_mapping = _names.PACKED

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = self._config = DeepseekConfig(vllm_config.model_config.hf_text_config)
        hidden, stage, spec = config.hidden_size, get_pp_group(), vllm_config.speculative_config
        self._is_last: bool = stage.is_last_rank
        # MTP reads the streams, so the way from them to the head is then part of the logits.
        self._gives_streams = bool(spec and spec.method == "mtp")
        self.embed: Any = PPMissingLayer()
        if stage.is_first_rank:
            self.embed = VocabParallelEmbedding(config.vocab_size, hidden)
        self._start, self._stop, self.layers = make_layers(
            config.num_hidden_layers, lambda prefix: self._layer(vllm_config, prefix), "layers"
        )
        config.refuse_cut(self._start)
        self.exit: Any = Exit(config) if self._is_last else PPMissingLayer()
        self.head = ParallelLMHead(config.vocab_size, hidden) if self._is_last else PPMissingLayer()
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def _layer(self, engine: VllmConfig, prefix: str) -> Layer:
        config, number = self._config, extract_layer_index(prefix)
        layer = Layer(config, config.layers[number], engine, prefix)
        if number in config.get("engram_layer_ids", ()):
            from vllm_cairn_deepseek_v4._engram import Engram, token_classes

            layer.engram = Engram(config, number, engine, f"{prefix}.engram")
            if not hasattr(self, "classes"):
                self.register_buffer("classes", token_classes(config, engine), persistent=False)
        return layer

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.embed(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> Any:
        count = self._config.hc_mult
        streams = torch.zeros(batch_size, count, self._config.hidden_size, dtype=dtype).to(device)
        return _outlet(streams, streams.new_zeros(batch_size, count, dtype=torch.float32))

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        ngrams: Tensor | None = None,
    ) -> Any:
        if (given := intermediate_tensors) is None:
            flow = Flow(input_ids, positions, streams_of(self._config, self.embed(input_ids)))
        else:
            flow = Flow(input_ids, positions, given["streams"], given["weights"].float().sum(1))
        for layer in self.layers[self._start : self._stop]:
            if engram := getattr(layer, "engram", None):
                flow.streams = engram(flow.streams, self.get_buffer("classes")[ngrams])
            layer(flow)
        assert flow.weights is not None
        if not self._is_last:
            return _outlet(flow.streams, flow.weights[:, : self._config.hc_mult])
        if self._gives_streams:
            return flow.streams.flatten(1)
        return self.exit(flow.streams, flow.weights)

    def tap(self, layer: int, materialized: bool, keep: Callable[[Tensor], None]) -> bool:
        """The mean of the streams."""
        if is_here := self._start <= max(0, layer - 1) < self._stop:
            if layer:
                hook = self.layers[layer - 1].register_forward_hook
                hook(lambda _, inputs, __: keep(inputs[0].streams.mean(1)))
            else:
                self.embed.register_forward_hook(lambda _, __, embedded: keep(embedded))
        return is_here

    def compute_logits(self, hidden_states: Tensor) -> Any:
        if self._gives_streams:
            hidden_states = self.exit(hidden_states.unflatten(1, (self._config.hc_mult, -1)))
        return self.logits_processor(self.head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        def place_of(name: str) -> str | None:
            if name.startswith(("hc_head_", "norm.")):
                return f"exit.{name}"
            return None if name.startswith("mtp.") else name

        return _names.load(self, weights, place_of)


def _outlet(streams: Tensor, weights: Tensor) -> IntermediateTensors:
    """All travels in the model's dtype, so an fp32 weight is the sum of three such numbers."""
    terms = []
    for _ in range(3):
        terms.append(weights.to(streams.dtype))
        weights = weights - terms[-1]
    return IntermediateTensors({"streams": streams, "weights": torch.stack(terms, dim=1)})
