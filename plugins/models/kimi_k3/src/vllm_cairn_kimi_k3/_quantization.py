"""Checkpoints whose routed experts are in compressed-tensors' MXFP4, and all else in floats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class Mxfp4Experts(QuantizationConfig):
    """Every process imports this class as it starts, so the layers are imported only when used."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        groups = (hf_quant_cfg.get("config_groups") or {}).values()
        weights_only = not any(group.get("input_activations") for group in groups)
        agreed = user_quant in (None, "compressed-tensors", "mxfp4", cls.get_name())
        packed = hf_quant_cfg.get("format") == "mxfp4-pack-quantized"
        return cls.get_name() if packed and weights_only and agreed else None

    @classmethod
    def get_name(cls) -> Any:
        return "mxfp4_experts"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Mxfp4Experts:
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from vllm_cairn_kimi_k3._mxfp4 import Mxfp4Format
        from vllm_cairn_moe.experts import Experts

        if isinstance(layer, Experts):
            return Mxfp4Format()
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
