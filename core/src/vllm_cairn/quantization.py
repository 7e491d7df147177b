"""The base of what `cairn_quantizations` names."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class Quantization(QuantizationConfig):
    """A subclass gives its `name`, and each layer's weight format in `get_quant_method`.

    Every process imports it as it starts, so import the layers inside that method.
    """

    name: ClassVar[str]
    """The value of `--quantization`."""

    @classmethod
    def get_name(cls) -> Any:
        return cls.name

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """`config` is the `quantization_config` of the model's config.json."""
        return cls()

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # vLLM would insist on such a file, and fail on a byte-order mark.
