"""The weight format of a linear layer whose matrix is quantized."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from vllm_cairn.loading import Tensors
from vllm_cairn_quant_layers._stored import matrix_of, refusing, where_of
from vllm_cairn_quant_layers.matrices import Matrix, MatrixFormat

_UNLIKE = "it is quantized unlike a matrix that vLLM fuses it with"


class MatrixLinear(LinearMethodBase):
    """Takes the format of the first matrix that arrives. If that has floats, it steps aside."""

    def __init__(
        self,
        expected: Callable[[int, int], MatrixFormat],
        quantizer: Callable[[Tensor], Matrix] | None,
    ) -> None:
        self._expected, self.quantizer = expected, quantizer
        self.format: MatrixFormat | None = None
        self._order: Tensor | None = None
        self._tensors: dict[str, Tensor] = {}
        self._rows = 0

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        # One column stands in: the width depends on what arrives, and on the model's edits.
        weight = nn.Parameter(
            torch.empty(sum(output_partition_sizes), 1, dtype=params_dtype), False
        )
        vars(weight).update(attributes, input_dim=1, output_dim=0)
        layer.register_parameter("weight", weight)

    @contextmanager
    def receiving(self, layer: Any) -> Iterator[None]:
        """Stand between the model class and the layer's own loader, which knows the rank's rows."""
        place = layer.weight.weight_loader
        layer.weight.weight_loader = partial(self._receive, layer, place)
        if lacks_loader := not hasattr(layer, "load_weights"):
            layer.load_weights = partial(_load_weights, layer)  # Or vLLM would warn of the dtype.
        yield
        layer.weight.weight_loader = place
        if lacks_loader:
            del layer.load_weights

    def keep_floats(self, layer: Any) -> None:
        layer.weight.data = layer.weight.new_empty(len(layer.weight), _width(layer))
        layer.quant_method = UnquantizedLinearMethod()

    def expect(self, layer: Any) -> None:
        """Take the declared format, for dummy weights."""
        self._allocate(layer, self._expected(_width(layer), layer.input_size))
        for tensor in self._tensors.values():
            tensor.zero_()

    def process_weights_after_loading(self, layer: Any) -> None:
        assert self.format
        order = None if self._order is None else self._order.to(layer.weight.device)
        self._product = self.format.linear(self._tensors, order, layer.params_dtype)
        self._tensors, self._order = {}, None
        layer.weight.data = layer.weight.new_empty(0)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._product(x, bias)

    def _receive(
        self, layer: Any, place: Any, weight: Any, tensor: Tensor, *shard: Any, **named: Any
    ) -> None:
        with refusing(where_of(tensor)):
            matrix = matrix_of(tensor, self.quantizer)
            if self._rows and (matrix is None) != (self.format is None):
                raise ValueError(_UNLIKE)
            self._rows += len(tensor)
            if matrix is None:
                if layer.quant_method is self:
                    self.keep_floats(layer)
                place(weight, tensor, *shard, **named)
                return
            if matrix.columns != layer.input_size or self._rows > layer.output_size:
                raise ValueError(f"it stands for {list(tensor.shape)}, unlike its layer")
            # The loader places the rows' numbers. So only this rank's rows are ever decoded.
            numbers = nn.Parameter(torch.full((len(weight),), -1, device="cpu"), False)
            vars(numbers).update(output_dim=0)
            place(numbers, torch.arange(matrix.rows, device="cpu"), *shard, **named)
            self._fill(layer, matrix, numbers.data)

    def _fill(self, layer: Any, matrix: Matrix, sources: Tensor) -> None:
        width = _width(layer)
        start = layer.tp_rank * width if width < matrix.columns else 0
        share = matrix.share(slice(start, start + width))
        if self.format is None:
            self._allocate(layer, share.format)
            self._order = share.order
        elif share.format != self.format or not share.has_order(self._order):
            raise ValueError(_UNLIKE)
        for rows, shift in _runs(sources):
            for slab in matrix.slabs(rows):
                for name, values in share.convert(slab).items():
                    self._tensors[name][slab.start + shift : slab.stop + shift].copy_(values)

    def _allocate(self, layer: Any, format: MatrixFormat) -> None:
        self.format, weight = format, layer.weight
        for name, (width, dtype) in format.tensors().items():
            shape = len(weight), *([] if width is None else [width])
            if name == "weight":  # Core follows this call, and so sees what stays empty.
                weight.data = self._tensors[name] = weight.new_empty(shape, dtype=dtype)
            else:
                self._tensors[name] = torch.empty(shape, dtype=dtype, device=weight.device)


def _width(layer: Any) -> int:
    return int(getattr(layer, "input_size_per_partition", layer.input_size))


def _runs(sources: Tensor) -> Iterator[tuple[slice, int]]:
    """The runs of a matrix's rows among `sources`, and how far each has moved."""
    breaks = (sources.diff() != 1) & (sources[1:] >= 0) | (sources >= 0).diff()
    for start, stop in pairwise([0, *(breaks.nonzero().flatten() + 1).tolist(), len(sources)]):
        if (first := int(sources[start])) >= 0:
            yield slice(first, first + stop - start), start - first


def _load_weights(layer: nn.Module, tensors: Tensors) -> Iterator[str]:
    for name, tensor in tensors:
        if name != "bias" or layer.bias is not None:  # Core refuses a stray one that is not zero.
            parameter: Any = layer.get_parameter(name)
            parameter.weight_loader(parameter, tensor)
            yield name
