"""What is around the layers of a model whose residual is in fp32."""

from collections.abc import Callable, Iterable, Mapping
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
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    extract_layer_index,
    make_layers,
)
from vllm.sequence import IntermediateTensors

from vllm_cairn.ops import rms_norm
from vllm_cairn.parts import vector

Streams = dict[str, Tensor]
"""What passes from layer to layer: "residual", and whatever else a model has."""


class Norm(nn.Module):
    """An RMS norm in fp32."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self._epsilon = vector(width), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), self.weight.data, self._epsilon)


class Decoder(nn.Module):
    """A `layer` is made of the configuration, its prefix and its number, and updates `Streams`."""

    supports_pp = True

    def __init__(
        self,
        engine: VllmConfig,
        layer: Callable[[VllmConfig, str, int], nn.Module],
        other_streams: Mapping[str, int],
    ) -> None:
        super().__init__()
        config, stage = engine.model_config.hf_text_config, get_pp_group()
        if engine.quant_config:
            raise NotImplementedError("vllm-cairn-ports takes it only in floats")
        sizes = config.vocab_size, config.hidden_size
        self._widths = {"residual": config.hidden_size, **other_streams}
        self._dtype, self._is_last = torch.get_default_dtype(), stage.is_last_rank
        self.embed_tokens: Any = PPMissingLayer()
        self.norm: Any = PPMissingLayer()
        self.lm_head: Any = PPMissingLayer()
        is_tied = getattr(config, "tie_word_embeddings", False)
        if stage.is_first_rank or (self._is_last and is_tied):
            self.embed_tokens = VocabParallelEmbedding(*sizes)
        self._start, self._stop, self.layers = make_layers(
            config.num_hidden_layers,
            lambda prefix: layer(engine, prefix, extract_layer_index(prefix)),
            "layers",
        )
        if self._is_last:
            self.norm = Norm(config.hidden_size, config.rms_norm_eps)
            self.lm_head = ParallelLMHead(*sizes)
            if is_tied:
                self.lm_head = self.lm_head.tie_weights(self.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def first_residual(self, embedded: Tensor) -> Tensor:
        return embedded.float()

    def renamed(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        """A checkpoint's tensor as the modules have it."""
        return name, tensor

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.embed_tokens(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> Any:
        shapes = ((name, (batch_size, width)) for name, width in self._widths.items())
        return IntermediateTensors(
            {n: torch.zeros(s, dtype=dtype, device=device) for n, s in shapes}
        )

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        if intermediate_tensors is None:
            embedded = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            streams = {"residual": self.first_residual(embedded)}
        else:
            streams = {name: each.float() for name, each in intermediate_tensors.items()}
        for layer in self.layers[self._start : self._stop]:
            layer(positions, streams)
        if self._is_last:
            return self.norm(streams["residual"]).to(self._dtype)
        return IntermediateTensors({name: x.to(self._dtype) for name, x in streams.items()})

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(self.renamed(*each) for each in weights)
