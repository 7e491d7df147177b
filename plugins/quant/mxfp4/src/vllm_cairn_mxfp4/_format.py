"""How a rank keeps its share of an MXFP4 matrix."""

from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from vllm_cairn_moe.placement import GroupedProduct, PackedProduct
from vllm_cairn_mxfp4 import ops
from vllm_cairn_quant_layers.matrices import (
    Linear,
    Matrix,
    MatrixFormat,
    Share,
    require_whole_groups,
)

_GROUP = 32


@attrs.frozen
class Mxfp4Format(MatrixFormat):
    columns: int

    def tensors(self) -> Mapping[str, tuple[int, torch.dtype]]:
        widths = {"weight": self.columns // 2, "scales": self.columns // _GROUP}
        return {name: (width, torch.uint8) for name, width in widths.items()}

    def linear(
        self, tensors: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> Linear:
        weight = self._packed(tensors, dtype)
        return lambda x, bias: ops.mxfp4_linear(x, weight, bias)

    def grouped(
        self, stacks: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> GroupedProduct:
        return PackedProduct(ops.grouped_mxfp4, self._packed(stacks, dtype))

    def _packed(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> ops.Mxfp4:
        codes, scales = tensors["weight"], tensors["scales"]
        return ops.pack_mxfp4(ops.Mxfp4(codes, scales, codes.shape[-2], self.columns, dtype))


def format_for(share: int, columns: int) -> Mxfp4Format:
    require_whole_groups(_GROUP, share, columns)
    return Mxfp4Format(share)


class Mxfp4Matrix(Matrix):
    """Its `codes` and `scales` are as `ops.Mxfp4` has them."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        if (scales == 255).any():
            raise ValueError("it has a scale that is not finite")
        self._codes, self._scales = codes, scales
        self.rows, self.columns = len(codes), 2 * codes.shape[1]

    def floats(self, rows: slice) -> Tensor:
        return ops.floats(self._codes[rows], self._scales[rows])

    def share(self, columns: slice) -> Share:
        def convert(rows: slice) -> Mapping[str, Tensor]:
            return {
                name: tensor[rows, columns.start // width : columns.stop // width].clone()
                for name, tensor, width in (
                    ("weight", self._codes, 2),
                    ("scales", self._scales, _GROUP),
                )
            }

        return Share(format_for(columns.stop - columns.start, self.columns), convert)
