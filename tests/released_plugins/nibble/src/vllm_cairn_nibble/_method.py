"""The value of `--quantization`."""

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm_cairn.quantization import Quantization

from . import METHOD


class Int4(Quantization):
    name = METHOD

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        # Here, because every process of vLLM imports this class as it starts.
        from vllm.model_executor.layers.linear import LinearBase

        from ._linear import Int4Linear

        return Int4Linear(prefix) if isinstance(layer, LinearBase) else None
