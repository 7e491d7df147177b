"""How checkpoints store FP8. The server imports this, so it leaves the products out."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from vllm_cairn.quantization import LayerFormat
from vllm_cairn_quant_layers.matrices import Matrix, MatrixFormat
from vllm_cairn_quant_layers.schemes import FLOATS, Headers, MatrixScheme

# All of them multiply, whatever their names say. A stack's are named after the stack itself.
_SCALES = ".weight_scale_inv", ".weight_scale", ".scale", "_scale_inv", "_scale"
_STORAGES = "matrix", "stack", "float-quantized", "naive-quantized", "mxfp8-quantized"


class Fp8Scheme(MatrixScheme):
    """Inputs are scaled by token, so a stored scale for them is not used."""

    def accepts(self, format: LayerFormat) -> bool:
        weights = format.weights
        is_fp8 = (weights.type, weights.bits, weights.symmetric) == ("float", 8, True)
        return is_fp8 and format.storage in _STORAGES

    def endings(self, format: LayerFormat) -> Collection[str]:
        return _values(format), *_SCALES, ".input_scale", ".activation_scale"

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, ...]:
        shape = headers[_values(format)].shape
        if len(shape) != 2 + (format.storage == "stack"):
            raise headers.misfit(_values(format), "a matrix")
        headers.require(_values(format), ["F8_E4M3", "F8_E5M2"], shape)
        *stack, rows, columns = shape
        shapes: list[tuple[int, ...]] = [(rows, 1), (rows,), (1, 1), (1,), ()]
        if block := _block(format):
            shapes = [(-(-rows // block[0]), -(-columns // block[1]))]
        ending = next((each for each in _SCALES if each in headers), _SCALES[block is None])
        headers.require(ending, [*FLOATS, "F8_E8M0", "U8"], *((*stack, *s) for s in shapes))
        return shape

    def matrix(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Matrix:
        from vllm_cairn_fp8._format import Fp8Matrix

        values = tensors[_values(format)]
        scales = next(tensors[each] for each in _SCALES if each in tensors)
        if scales.dtype is torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        if block := _block(format):
            return Fp8Matrix(values, scales, block)
        rows, columns = values.shape
        return Fp8Matrix(values, scales.reshape(-1, 1), (rows // scales.numel(), columns))

    def expected(self, format: LayerFormat, share: int, columns: int) -> MatrixFormat:
        from vllm_cairn_fp8._format import Int8Format

        return Int8Format(share)


def _values(format: LayerFormat) -> str:
    return "" if format.storage == "stack" else ".weight"


def _block(format: LayerFormat) -> tuple[int, int] | None:
    weights = format.weights
    return weights.block or ((1, weights.group_size) if weights.group_size else None)
