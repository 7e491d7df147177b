"""Quantizing a float checkpoint's embedding and head to int8."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_cairn.loading import ModelEdit, plain_tables
from vllm_cairn_w8a8 import ops

__all__ = ["QuantizeVocabulary"]


class QuantizeVocabulary(ModelEdit):
    """They load as floats, because model classes tie them in many ways."""

    def built(self, model: nn.Module) -> None:
        layers = [each for each in model.modules() if isinstance(each, VocabParallelEmbedding)]
        method = _Int8Vocabulary(layers, plain_tables(model))
        for layer in layers:
            layer.quant_method = method


class _Int8Vocabulary(UnquantizedEmbeddingMethod):
    """One for all the `layers` of a model, so that those that are tied share their codes."""

    def __init__(self, layers: list[VocabParallelEmbedding], kept: set[Tensor]) -> None:
        super().__init__()
        self._kept = kept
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
            if matrix not in self._kept:
                matrix.data = matrix.new_empty(0)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.int8_linear(x, self._weights[layer.weight], bias, torch.float32)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        return ops.int8_embed(input_, self._weights[layer.weight])
