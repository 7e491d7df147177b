"""`--quantization w8a8`, and the scheme for checkpoints.

Neither needs to know which layers are quantized: that follows from the tensors that reach each.
"""

from collections.abc import Mapping
from typing import Any

import torch

from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, Quantization, QuantScheme
from vllm_cairn_w8a8._stored import EITHER_WAY, STATIC, check_layer

_WEIGHTS = "int8 symmetric by channel", "int8 symmetric by tensor"
# What a layer must have beside its matrix: by ModelSlim's label, or by compressed-tensors' inputs.
_NEEDED = {
    "W8A8": STATIC,
    "W8A8S": STATIC,  # Its codes are sparse, and stored like any.
    EITHER_WAY: ("weight_scale",),
    "W8A8_DYNAMIC": ("weight_scale",),
    "int8 symmetric by token": ("weight_scale",),
    "int8 symmetric by tensor": ("weight_scale", "input_scale"),
    "int8 asymmetric by tensor": ("weight_scale", "input_scale", "input_zero_point"),
}


class OnLoading(Quantization):
    name = "w8a8"

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return _method_for(layer, None)


class Int8Scheme(QuantScheme):
    takes_unlisted = True

    def accepts(self, format: LayerFormat) -> bool:
        inputs = format.inputs
        is_scaled_so = inputs is not None and (inputs.granularity == "token" or not inputs.dynamic)
        return is_scaled_so and str(format.weights) in _WEIGHTS and _key(format) in _NEEDED

    def check(self, format: LayerFormat, name: str, tensors: Mapping[str, StoredTensor]) -> None:
        check_layer(tensors, name, _NEEDED[_key(format)])

    def method(self, format: LayerFormat, layer: torch.nn.Module) -> Any:
        return _method_for(layer, format)


def _key(format: LayerFormat) -> str:
    return format.storage if format.source == "ascend" else str(format.inputs)


def _method_for(layer: torch.nn.Module, format: LayerFormat | None) -> Any:
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_cairn_moe.experts import Experts
    from vllm_cairn_w8a8._experts import Int8Experts
    from vllm_cairn_w8a8._layers import Int8Linear

    if isinstance(layer, Experts):
        return Int8Experts(format)
    return Int8Linear(format) if isinstance(layer, LinearBase) else None
