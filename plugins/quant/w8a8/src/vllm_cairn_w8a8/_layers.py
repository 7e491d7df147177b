"""The int8 weight format of vLLM's linear layers."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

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
