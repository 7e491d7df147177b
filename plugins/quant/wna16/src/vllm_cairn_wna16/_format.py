"""How a rank keeps its share of a matrix of integers."""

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
    require_whole_groups,
)
from vllm_cairn_quant_layers.nibbles import packed
from vllm_cairn_wna16 import ops

_SMALLEST_GROUP = 32  # That Ascend's operators take.


@attrs.frozen
class GroupFormat(MatrixFormat):
    columns: int
    bits: int
    group: int
    has_zeros: bool
    scale_dtype: torch.dtype

    def tensors(self) -> Mapping[str, tuple[int, torch.dtype]]:
        groups = -(-self.columns // self.group)
        kept = {
            "weight": (self.columns * self.bits // 8, torch.uint8),
            "scales": (groups, self.scale_dtype),
        }
        return kept | ({"zeros": (groups, torch.uint8)} if self.has_zeros else {})

    def linear(
        self, tensors: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> Linear:
        weight = self._packed(tensors, order, dtype)
        return lambda x, bias: ops.wna16_linear(x, weight, bias)

    def grouped(
        self, stacks: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> GroupedProduct:
        return PackedProduct(ops.wna16_grouped_linear, self._packed(stacks, order, dtype))

    def _packed(
        self, tensors: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> ops.GroupWeight:
        codes, scales, zeros = tensors["weight"], tensors["scales"].float(), tensors.get("zeros")
        sizes = codes.shape[-2], self.columns, dtype, self.bits, self.group
        return ops.pack_wna16(ops.GroupWeight(codes, scales, zeros, *sizes, order))


class GroupMatrix(Matrix):
    def __init__(self, integers: Integers) -> None:
        self._stored = integers
        self.rows, self.columns = len(integers.scales), integers.columns

    def floats(self, rows: slice) -> Tensor:
        return self._stored.floats(rows)

    def share(self, columns: slice) -> Share:
        stored, width = self._stored, columns.stop - columns.start
        require_whole_groups(stored.group, width, self.columns)
        if stored.groups is None:
            group, groups = min(stored.group, width), stored.groups_of(columns)
            return Share(
                self._format(width, group),
                lambda rows: self._tensors(rows, stored.codes(rows)[:, columns], groups),
            )
        if width < self.columns:
            return self._scattered_share(columns)
        order = stored.groups.argsort(stable=True)
        return Share(
            self._format(width, stored.group),
            lambda rows: self._tensors(rows, stored.codes(rows)[:, order], slice(None)),
            order.int(),
        )

    def _scattered_share(self, columns: slice) -> Share:
        """The rank has some columns of every group. Weights of zero fill each to whole runs."""
        stored, run = self._stored, _SMALLEST_GROUP
        assert stored.groups is not None
        groups, inputs = stored.groups[columns].sort(stable=True)
        counts = groups.bincount()
        runs = -(-counts // run)
        gaps = runs * run - counts
        places = torch.arange(len(groups), device="cpu") + (gaps.cumsum(0) - gaps)[groups]
        of_runs = torch.repeat_interleave(runs)
        order = inputs.new_zeros(len(of_runs) * run).index_copy(0, places, inputs)

        def convert(rows: slice) -> Mapping[str, Tensor]:
            own = stored.codes(rows)[:, columns][:, inputs]
            if stored.zeros is None:
                codes = own.new_full((len(own), len(order)), 2 ** (stored.bits - 1))
            else:
                codes = stored.zeros[rows][:, of_runs].repeat_interleave(run, 1)
            return self._tensors(rows, codes.index_copy(1, places, own), of_runs)

        return Share(self._format(len(order), run), convert, order.int())

    def _format(self, columns: int, group: int) -> GroupFormat:
        stored = self._stored
        if columns * stored.bits % 8:
            raise ValueError(f"a rank's {columns} inputs do not fill whole bytes")
        has_zeros = stored.zeros is not None
        return GroupFormat(columns, stored.bits, group, has_zeros, stored.scales.dtype)

    def _tensors(self, rows: slice, codes: Tensor, groups: slice | Tensor) -> Mapping[str, Tensor]:
        stored = self._stored
        kept = {
            "weight": packed(codes) if stored.bits == 4 else codes,
            "scales": stored.scales[rows][:, groups],
        }
        return kept | ({} if stored.zeros is None else {"zeros": stored.zeros[rows][:, groups]})
