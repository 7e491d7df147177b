"""What a plugin supplies for quantized weights: a whole method, or a scheme for single layers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs
import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.settings import Settings

__all__ = ["LayerFormat", "NumberFormat", "QuantScheme", "Quantization"]


class Quantization(QuantizationConfig):
    """A method of quantization. `get_quant_method(layer, prefix)` gives each layer's format.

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

    def prepare(self, settings: Settings) -> None:
        """Called in each worker just before the model is built, and again for each reload.

        Some draft classes make another instance. It finds this one in `get_current_vllm_config()`.
        """

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # vLLM would insist on such a file, and fail on a byte-order mark.


@attrs.frozen
class NumberFormat:
    """How a layer's weights or its inputs are quantized."""

    bits: int
    type: str = "int"
    """Either "int" or "float"."""
    granularity: str = "channel"
    """What shares a scale: a "tensor", "channel", "group", "block" or "token"."""
    group_size: int | None = None
    symmetric: bool = True
    dynamic: bool = False
    """Whether scales are worked out while running, and so are not stored."""
    block: tuple[int, int] | None = None
    """The rows and the columns of a "block"."""

    def __str__(self) -> str:
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        return f"{self.type}{self.bits} {symmetry} by {self.granularity}"


@attrs.frozen
class LayerFormat:
    """What a checkpoint says of one layer. Its `inputs` are None if they stay floats."""

    weights: NumberFormat
    inputs: NumberFormat | None
    source: str
    """The value of `--quantization` for such a checkpoint, which decides its tensors' names."""
    storage: str
    """The checkpoint's own name for the format, such as "pack-quantized"."""


class QuantScheme(ABC):
    """A provider of weight formats. The server imports it too, so import layers in `method`."""

    priority: int = 0
    takes_unlisted: bool = False
    """Whether layers that a checkpoint does not list may have its format, and load as floats."""

    @abstractmethod
    def accepts(self, format: LayerFormat) -> bool:
        """Whether it can load and run layers in this format."""

    @abstractmethod
    def method(self, format: LayerFormat, layer: torch.nn.Module) -> Any:
        """vLLM's `LinearMethodBase` for a linear `layer`, an expert format, or None for floats."""

    def check(self, format: LayerFormat, name: str, tensors: Mapping[str, StoredTensor]) -> None:  # noqa: B027
        """Raise a `StartupError` if the checkpoint's `tensors` do not fit its layer `name`."""
