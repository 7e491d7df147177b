"""The three values of `--quantization`.

None of them says which layers are quantized: that follows from the tensors that reach each.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import torch
from vllm.transformers_utils.repo_utils import file_or_path_exists

from vllm_cairn import StartupError
from vllm_cairn.quantization import Quantization
from vllm_cairn_w8a8 import _compressed_tensors, _modelslim


class _Method(Quantization):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase

        from vllm_cairn_moe.experts import Experts
        from vllm_cairn_w8a8._experts import Int8Experts
        from vllm_cairn_w8a8._layers import Int8Linear

        quantizes = isinstance(self, OnLoading)
        if isinstance(layer, Experts):
            return Int8Experts(quantizes)
        return Int8Linear(quantizes) if isinstance(layer, LinearBase) else None


class ModelSlim(_Method):
    name = "ascend"


class OnLoading(_Method):
    name = "w8a8"


class CompressedTensors(_Method):
    name = "compressed-tensors"

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.config = config or {}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(config)


def detect(config: Any) -> None:
    """Recognize ModelSlim checkpoints, which config.json does not mark, and refuse a misfit."""
    spec = config.speculative_config
    for model in config.model_config, *([spec.draft_model_config] if spec else []):
        described = file_or_path_exists(model.model, _modelslim.DESCRIPTION, model.revision)
        if described and model.quantization == OnLoading.name:
            raise StartupError(
                f"{model.model} is quantized already, as its {_modelslim.DESCRIPTION} says.",
                "Start without --quantization, or with --quantization ascend.",
            )
        if not described and model.quantization == ModelSlim.name:
            raise StartupError(
                f"--quantization ascend needs {_modelslim.DESCRIPTION}, which {model.model} lacks.",
                "For a float checkpoint, leave the flag out or give --quantization w8a8.",
            )
        if described and model.quantization is None:
            model.quantization = ModelSlim.name
    if config.quant_config is None and config.model_config.quantization == ModelSlim.name:
        # This also downloads the description.
        config.quant_config = config.get_quantization_config(
            config.model_config, config.load_config
        )
    if isinstance(config.quant_config, CompressedTensors):
        _compressed_tensors.check_config(config.quant_config.config, config.model_config.model)
