"""The format of experts whose matrices are quantized."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from copy import copy

import torch
from torch import Tensor

from vllm_cairn_moe.experts import Cut, ExpertFormat, Experts
from vllm_cairn_moe.placement import GroupedProduct
from vllm_cairn_quant_layers._stored import matrix_of, refusing, where_of
from vllm_cairn_quant_layers.matrices import Matrix, MatrixFormat, SplitError


class MatrixExperts(ExpertFormat):
    """It has the `expected` format until a matrix arrives, and then gives way to one for that."""

    def __init__(
        self,
        expected: Callable[[int, int], MatrixFormat],
        quantizer: Callable[[Tensor], Matrix] | None,
        layer: Experts,
    ) -> None:
        self._expected, self._quantizer = expected, quantizer
        self._inner = layer.inner_width // layer.placement.slicing.size, layer.inner_width
        self._arrived: MatrixFormat | None = None
        self._dtype = torch.get_default_dtype()
        self._orders: dict[int, Tensor | None] = {}

    def tensors(self, columns: int) -> Mapping[str, tuple[int | None, torch.dtype]]:
        self.format = self._arrived or self._expected(columns, columns)
        return self.format.tensors()

    def stored(self, name: str, tensor: Tensor, columns: int) -> Mapping[str, Tensor] | None:
        if name != "weight":
            raise ValueError("it is of a format that the checkpoint does not declare for experts")
        return None

    def cut(self, tensor: Tensor, expert: int, rows: slice, columns: slice) -> Cut | None:
        with refusing(where_of(tensor)):
            if (matrix := matrix_of(tensor, self._quantizer)) is None:
                return None
            share, form = matrix.share(columns), self
            if share.order is not None and columns.stop - columns.start < matrix.columns:
                raise SplitError("its inputs are reordered, so a rank must hold all of them")
            if share.format != self._arrived:
                form = copy(self)
                form._arrived, form._orders = share.format, {}
            if not share.has_order(form._orders.setdefault(expert, share.order)):
                raise ValueError("its inputs are in another order than the gate's")

        def slabs() -> Iterator[Mapping[str, Tensor]]:
            with refusing(where_of(tensor)):
                yield from map(share.convert, matrix.slabs(rows))

        return Cut(form, slabs())

    def pack(self, stacks: Mapping[str, Tensor]) -> GroupedProduct:
        if self._arrived is None:  # Dummy weights are refused as real ones would be.
            with refusing("An expert's matrix"):
                self._expected(*self._inner)
        order = None
        if given := [each for each in self._orders.values() if each is not None]:
            plain = torch.arange(len(given[0]), dtype=torch.int32, device="cpu")
            each = (self._orders[expert] for expert in range(len(stacks["weight"])))
            order = torch.stack([plain if own is None else own for own in each])
            order = order.to(stacks["weight"].device)
        self._orders.clear()
        return self.format.grouped(stacks, order, self._dtype)
