"""Which layers it takes."""

from typing import Any

from torch import nn

from vllm_cairn.quantization import LayerFormat, QuantScheme


class Int4Scheme(QuantScheme):
    def accepts(self, format: LayerFormat) -> bool:
        is_packed = format.storage == "pack-quantized" and format.inputs is None
        return is_packed and str(format.weights) == "int4 symmetric by group"

    def method(self, format: LayerFormat, layer: nn.Module) -> Any:
        from vllm.model_executor.layers.linear import LinearBase

        from cairn_example_int4_weights._linear import Int4Linear

        assert format.weights.group_size
        return Int4Linear(format.weights.group_size) if isinstance(layer, LinearBase) else None
