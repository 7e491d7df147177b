"""The int8 weight formats of vLLM's linear layers, embeddings and heads."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_cairn.loading import ModelEdit
from vllm_cairn_w8a8 import ops


class Int8Linear(LinearMethodBase):
    """If it `quantizes`, the checkpoint has floats. All but the codes is `loaded`."""

    def __init__(self, quantizes: bool) -> None:
        self.quantizes = quantizes
        self.loaded: ops.Int8Weight | None = None

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        codes = nn.Parameter(torch.empty(shape, dtype=torch.int8), False)
        vars(codes).update(attributes, input_dim=1, output_dim=0)
        layer.register_parameter("weight", codes)

    def blank(self, layer: Any) -> ops.Int8Weight:
        """Without codes, and with scales of zero. A model edit may have resized the layer."""
        rows, columns = layer.weight.shape
        mixing = ops.mixing_for(columns) if self.quantizes else 1
        scales = layer.weight.new_zeros(rows, dtype=torch.float32)
        return ops.Int8Weight(None, scales, rows, columns, layer.params_dtype, mixing)

    def process_weights_after_loading(self, layer: Any) -> None:
        plain = attrs.evolve(self.loaded or self.blank(layer), codes=layer.weight.data)
        self._weight = ops.pack_int8(plain, False)
        layer.weight.data = layer.weight.new_empty(0)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.int8_linear(x, self._weight, bias, x.dtype)


class QuantizeVocabulary(ModelEdit):
    """They load as floats, because model classes tie them in many ways."""

    def built(self, model: nn.Module) -> None:
        layers = [each for each in model.modules() if isinstance(each, VocabParallelEmbedding)]
        method = _Int8Vocabulary(layers)
        for layer in layers:
            layer.quant_method = method


class _Int8Vocabulary(UnquantizedEmbeddingMethod):
    """One for all the `layers` of a model, so that those that are tied share their codes."""

    def __init__(self, layers: list[VocabParallelEmbedding]) -> None:
        super().__init__()
        self._tables = [layer for layer in layers if not isinstance(layer, ParallelLMHead)]
        self._weights: dict[Tensor, ops.Int8Weight] = {}

    def process_weights_after_loading(self, layer: Any) -> None:
        matrix = layer.weight
        if matrix not in self._weights:
            rows, columns = matrix.shape
            mixing = ops.mixing_for(columns)
            codes, scales = ops.quantized(matrix.data, mixing)
            plain = ops.Int8Weight(codes, scales, rows, columns, matrix.dtype, mixing)
            embeds = any(table.weight is matrix for table in self._tables)
            self._weights[matrix] = ops.pack_int8(plain, embeds)
            matrix.data = matrix.new_empty(0)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.int8_linear(x, self._weights[layer.weight], bias, torch.float32)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        return ops.int8_embed(input_, self._weights[layer.weight])
