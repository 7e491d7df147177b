"""How a rank keeps its share of a 4-bit matrix."""

from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from vllm_cairn_moe.placement import GroupedProduct, PackedProduct
from vllm_cairn_quant_layers.integers import Integers
from vllm_cairn_quant_layers.matrices import (
    Linear,
    Matrix,
    MatrixFormat,
    Share,
    SplitError,
    require_whole_groups,
)
from vllm_cairn_quant_layers.nibbles import packed
from vllm_cairn_w4a8 import ops
from vllm_cairn_w8a8.ops import prepared


@attrs.frozen
class Int4Format(MatrixFormat):
    columns: int
    group: int
    scale_dtype: torch.dtype
    mixing: int = 1

    def __attrs_post_init__(self) -> None:
        if self.columns % 2:
            raise SplitError(f"a rank's {self.columns} inputs do not fill whole bytes")

    def tensors(self) -> Mapping[str, tuple[int, torch.dtype]]:
        groups = -(-self.columns // self.group)
        return {"weight": (self.columns // 2, torch.uint8), "scales": (groups, self.scale_dtype)}

    def linear(
        self, tensors: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> Linear:
        weight = self._packed(tensors, dtype)
        return lambda x, bias: ops.int4_linear(prepared(x, weight, None), weight, bias)

    def grouped(
        self, stacks: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> GroupedProduct:
        return PackedProduct(_grouped, self._packed(stacks, dtype))

    def _packed(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> ops.Int4Weight:
        codes, scales = tensors["weight"], tensors["scales"].float()
        sizes = codes.shape[-2], self.columns, dtype, self.group, self.mixing
        return ops.pack_int4(ops.Int4Weight(codes, scales, *sizes))


def _grouped(x: Tensor, weight: ops.Int4Weight, counts: Tensor) -> Tensor:
    return ops.int4_grouped_linear(prepared(x, weight, counts), weight, counts)


class Int4Matrix(Matrix):
    def __init__(self, integers: Integers) -> None:
        if integers.zeros is not None or integers.groups is not None:
            raise ValueError("it has zero points or an order of inputs, and W4A8 takes neither")
        self._stored = integers
        self.rows, self.columns = len(integers.scales), integers.columns

    def floats(self, rows: slice) -> Tensor:
        return self._stored.floats(rows)

    def share(self, columns: slice) -> Share:
        stored, width = self._stored, columns.stop - columns.start
        require_whole_groups(stored.group, width, self.columns)

        def convert(rows: slice) -> Mapping[str, Tensor]:
            scales = stored.scales[rows, stored.groups_of(columns)]
            return {"weight": packed(stored.codes(rows)[:, columns]), "scales": scales}

        return Share(Int4Format(width, min(stored.group, width), stored.scales.dtype), convert)
