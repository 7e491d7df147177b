"""The int8 weight formats of vLLM's linear layers and heads."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_cairn.quantization import LayerFormat
from vllm_cairn_w8a8 import ops


class Int8Linear(LinearMethodBase):
    """Without a `format`, the checkpoint has floats. All but the codes is `loaded`."""

    def __init__(self, format: LayerFormat | None) -> None:
        self.format, self.quantizes = format, format is None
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
        plain = attrs.evolve(self.loaded or self._dummy(layer), codes=layer.weight.data)
        self._weight = ops.pack_int8(plain, False)
        layer.weight.data = layer.weight.new_empty(0)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.product(x, self._weight, bias, x.dtype)

    def _dummy(self, layer: Any) -> ops.Int8Weight:
        blank, inputs = self.blank(layer), self.format and self.format.inputs
        if not inputs or inputs.dynamic:
            return blank
        return attrs.evolve(blank, input_scale=1.0, offsets=blank.scales.int())


class Int8Head(Int8Linear):
    """Logits keep the fp32 of their sums."""

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.product(x, self._weight, bias, torch.float32)
