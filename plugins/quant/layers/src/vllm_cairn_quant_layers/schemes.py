"""What a scheme supplies so that vLLM's layers, and experts, can take its matrices."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, QuantScheme
from vllm_cairn_quant_layers.matrices import Matrix, MatrixFormat

__all__ = ["FLOATS", "Headers", "MatrixScheme", "method_for"]

FLOATS = "F32", "F16", "BF16"
"""safetensors' names for the dtypes of scales."""

INCOMPLETE = "Check that the files are whole, and that all come from one run of the quantizer."


class Headers(dict[str, StoredTensor]):
    """A checkpoint's tensors for one `layer`, by the end of their names, such as ".qweight"."""

    def __init__(
        self, layer: str, endings: Collection[str], tensors: Mapping[str, StoredTensor]
    ) -> None:
        super().__init__({end: tensors[layer + end] for end in endings if layer + end in tensors})
        self.layer = layer

    def __missing__(self, ending: str) -> StoredTensor:
        file = next((str(each.file) for each in self.values()), "The checkpoint")
        raise StartupError(f"{file} has {self.layer} without its {ending[1:]}.", INCOMPLETE)

    def matrix(self, ending: str, dtypes: Collection[str]) -> tuple[int, int]:
        """The shape of a tensor that must be a matrix of one of `dtypes`."""
        if len(shape := self[ending].shape) != 2 or self[ending].dtype not in dtypes:
            raise self.misfit(ending, f"a matrix of {' or '.join(dtypes)}")
        return shape[0], shape[1]

    def require(self, ending: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        """Refuse a tensor that is missing, or that has none of these dtypes or shapes."""
        if self[ending].dtype not in dtypes or self[ending].shape not in shapes:
            raise self.misfit(ending, f"{' or '.join(dtypes)} {list(shapes[0])}")

    def misfit(self, ending: str, wanted: str) -> StartupError:
        """The error for a tensor that is not what is `wanted`."""
        tensor = self[ending]
        return StartupError(
            f"{self.layer}{ending} in {tensor.file} is {tensor.dtype} {list(tensor.shape)}, but "
            f"the declared format has {wanted} there.",
            INCOMPLETE,
        )


class MatrixScheme(QuantScheme):
    """A scheme whose tensors reach the model as one matrix, under the name of a float one.

    So a layer takes whatever format arrives for it, and one that must stay in floats gets floats.
    """

    priority = -1  # A plugin of the user's own goes first.
    takes_unlisted = True

    @abstractmethod
    def endings(self, format: LayerFormat) -> Collection[str]:
        """What may follow a layer's name in the names of the matrix's tensors."""

    @abstractmethod
    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, ...]:
        """The float matrix's, or a stack's. Raise a `StartupError` if the tensors do not fit."""

    @abstractmethod
    def matrix(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Matrix:
        """From the tensors of one matrix, by their endings. A `ValueError` refuses them."""

    @abstractmethod
    def expected(self, format: LayerFormat, share: int, columns: int) -> MatrixFormat:
        """The format of a `share` of the `columns`, going by the declaration alone."""

    def check(self, format: LayerFormat, name: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.shape(format, Headers(name, self.endings(format), tensors))

    def method(self, format: LayerFormat, layer: torch.nn.Module) -> Any:
        return method_for(layer, partial(self.expected, format))


def method_for(
    layer: torch.nn.Module,
    expected: Callable[[int, int], MatrixFormat],
    quantizer: Callable[[Tensor], Matrix] | None = None,
) -> Any:
    """The weight format for a linear layer or for experts, and None for any other `layer`.

    `expected` is as a `MatrixScheme`'s. Floats stay floats, unless there is a `quantizer`.
    """
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_cairn_moe.experts import Experts
    from vllm_cairn_quant_layers._experts import MatrixExperts
    from vllm_cairn_quant_layers._linear import MatrixLinear

    if isinstance(layer, Experts):
        return MatrixExperts(expected, quantizer, layer)
    return MatrixLinear(expected, quantizer) if isinstance(layer, LinearBase) else None
