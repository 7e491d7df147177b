"""The scheme for routed experts in compressed-tensors' MXFP4. All else must be in floats."""

from typing import Any

import torch

from vllm_cairn.quantization import LayerFormat, QuantScheme


class Mxfp4Experts(QuantScheme):
    priority = -1  # One that takes linear layers too is better.
    takes_unlisted = True

    def accepts(self, format: LayerFormat) -> bool:
        return format.storage == "mxfp4-pack-quantized" and format.inputs is None

    def method(self, format: LayerFormat, layer: torch.nn.Module) -> Any:
        from vllm_cairn_kimi_k3._mxfp4 import Mxfp4Format
        from vllm_cairn_moe.experts import Experts

        return Mxfp4Format() if isinstance(layer, Experts) else None
