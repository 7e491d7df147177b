"""`--quantization w4a8`."""

from typing import Any

import torch

from vllm_cairn.quantization import Quantization


class OnLoading(Quantization):
    name = "w4a8"

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm_cairn_quant_layers.schemes import method_for
        from vllm_cairn_w4a8._rounding import FloatMatrix, format_for

        return method_for(layer, lambda share, _: format_for(share), FloatMatrix)
