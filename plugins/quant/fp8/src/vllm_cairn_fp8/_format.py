"""Converting an FP8 matrix to W8A8, some rows at a time."""

import logging
from collections.abc import Mapping
from functools import cache

import attrs
import torch
from torch import Tensor

from vllm_cairn_moe.placement import GroupedProduct, PackedProduct
from vllm_cairn_quant_layers.integers import finite
from vllm_cairn_quant_layers.matrices import Linear, Matrix, MatrixFormat, Share
from vllm_cairn_quant_layers.nibbles import by_column
from vllm_cairn_w8a8 import ops

_log = logging.getLogger("vllm.cairn")


@attrs.frozen
class Int8Format(MatrixFormat):
    columns: int

    def tensors(self) -> Mapping[str, tuple[int | None, torch.dtype]]:
        return {"weight": (self.columns, torch.int8), "scales": (None, torch.float32)}

    def linear(
        self, tensors: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> Linear:
        weight = self._packed(tensors, dtype)
        return lambda x, bias: ops.product(x, weight, bias, x.dtype)

    def grouped(
        self, stacks: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> GroupedProduct:
        return PackedProduct(ops.grouped_product, self._packed(stacks, dtype))

    def _packed(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> ops.Int8Weight:
        _tell()
        codes, mixing = tensors["weight"], ops.mixing_for(self.columns)
        sizes = codes.shape[-2], self.columns, dtype, mixing
        return ops.pack_int8(ops.Int8Weight(codes, tensors["scales"], *sizes), False)


@cache
def _tell() -> None:
    _log.info("The FP8 matrices were converted to W8A8: int8 by row, with int8 inputs by token.")


class Fp8Matrix(Matrix):
    """Each `block` of rows and columns of `values` has one of the `scales`."""

    def __init__(self, values: Tensor, scales: Tensor, block: tuple[int, int]) -> None:
        self._values, self._scales, self._block = values, finite(scales.float()), block
        self.rows, self.columns = values.shape

    def floats(self, rows: slice, columns: slice = slice(None)) -> Tensor:
        blocks = torch.arange(self.rows, device="cpu")[rows] // self._block[0]
        scales = by_column(self._scales[blocks], self._block[1], self.columns)
        return self._values[rows, columns].float() * scales[:, columns]

    def share(self, columns: slice) -> Share:
        width = columns.stop - columns.start

        def convert(rows: slice) -> Mapping[str, Tensor]:
            codes, scales = ops.quantized(self.floats(rows, columns), ops.mixing_for(width))
            if not scales.isfinite().all():
                raise ValueError("it has a weight that is not finite")
            return {"weight": codes, "scales": scales}

        return Share(Int8Format(width), convert)
