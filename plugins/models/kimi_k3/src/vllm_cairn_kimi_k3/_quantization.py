"""Checkpoints whose routed experts are in compressed-tensors' MXFP4, and all else in floats."""

from collections.abc import Mapping
from typing import Any

import torch

from vllm_cairn.quantization import Quantization


class Mxfp4Experts(Quantization):
    name = "mxfp4_experts"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        groups = (hf_quant_cfg.get("config_groups") or {}).values()
        weights_only = not any(group.get("input_activations") for group in groups)
        agreed = user_quant in (None, "compressed-tensors", "mxfp4", cls.name)
        packed = hf_quant_cfg.get("format") == "mxfp4-pack-quantized"
        return cls.name if packed and weights_only and agreed else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from vllm_cairn_kimi_k3._mxfp4 import Mxfp4Format
        from vllm_cairn_moe.experts import Experts

        if isinstance(layer, Experts):
            return Mxfp4Format()
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
