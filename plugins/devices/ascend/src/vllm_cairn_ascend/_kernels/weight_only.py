"""W4A16 and W8A16: products that expand the weights tile by tile, as they read them."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import attrs
import torch
import torch_npu
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels._by_input import by_group, padded, signed_bytes, signed_nibbles
from vllm_cairn_ascend._kernels._nz import HALVES
from vllm_cairn_ascend._kernels._quantized import FORMAT, product_kernel, to_dtype, to_grouped
from vllm_cairn_ascend._kernels.experts import MOST_GROUPS, WIDEST, expert_of_rows, grouped_product

# A wider matrix, such as a head, is multiplied in parts.
ROWS_AT_ONCE = WIDEST // 256 * 256

Zeros = Callable[[Tensor], Tensor]
"""Zeros like a tensor, which must stay so."""


@attrs.frozen
class Matrix:
    """Called with [tokens, inputs], it gives the outputs and perhaps some padding."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    group: int  # 0 stands for the whole row.

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch_npu.npu_weight_quant_batchmatmul(
            x, self.codes, self.scales, self.offsets, antiquant_group_size=self.group
        )
        return product


@attrs.frozen
class Stack:
    """The same for experts, whose operator takes less: whole groups, of int4, without offsets."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor
    shifts: Tensor | None = None  # What the sum of a group's inputs adds, in place of offsets.
    in_halves: bool = False  # Whether each output is the sum of two, for the nibbles of a byte.

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        x = padded(x, self.codes.shape[1] - x.shape[1])
        scaling = {"antiquant_scale": [self.scales], "antiquant_offset": [self.offsets]}
        out = grouped_product(x, self.codes, counts, **scaling)
        if self.in_halves:
            out = out.view(len(x), -1, 2).sum(-1)
        if self.shifts is None:
            return out
        sums = x.reshape(len(x), self.shifts.shape[1], -1).sum(-1)
        return out + grouped_product(sums, self.shifts, counts)


def kernels(zeros: Zeros) -> list[Kernel]:
    return [
        Kernel("vllm_cairn_wna16.ops:pack_wna16", "ascend", partial(_pack, zeros), _takes),
        product_kernel("vllm_cairn_wna16.ops:wna16_linear", _linear, to_dtype),
        product_kernel("vllm_cairn_wna16.ops:wna16_grouped_linear", _grouped, to_grouped),
    ]


def shared_zeros() -> Zeros:
    """The grouped operator reads offsets even if there are none, so the layers share theirs."""
    alive: WeakValueDictionary[object, Tensor] = WeakValueDictionary()
    return lambda x: alive.setdefault((x.shape, x.dtype), torch.zeros_like(x))


def fits(weight: Any, bits: int) -> bool:
    groups = weight.scales.shape[-1]
    if weight.dtype not in HALVES or (groups > 1 and weight.group % 32):
        return False
    if weight.codes.dim() == 2:
        return bool(weight.columns <= WIDEST)
    depth = groups * weight.group if groups > 1 else weight.columns
    outputs = weight.rows * (bits // 4 if groups > 1 else 1)
    return bool(
        1 < len(weight.codes) <= MOST_GROUPS and depth <= WIDEST and outputs <= ROWS_AT_ONCE
    )


def parts_of(weight: Any) -> list[slice]:
    return [slice(start, start + ROWS_AT_ONCE) for start in range(0, weight.rows, ROWS_AT_ONCE)]


def matrix_of(weight: Any, rows: slice, bits: int, points: Tensor | None = None) -> Matrix:
    codes, scales = weight.codes[rows], by_group(weight.scales[rows].to(weight.dtype))
    codes = signed_bytes(codes) if bits == 8 else signed_nibbles(codes, bits, weight.columns)
    offsets = None if points is None else _offsets(points[rows], bits, weight.dtype)
    return Matrix(codes, scales, offsets, weight.group if len(scales) > 1 else 0)


def stack_of(zeros: Zeros, weight: Any, bits: int, points: Tensor | None = None) -> Stack:
    scales = by_group(weight.scales.to(weight.dtype))
    offsets = None if points is None else _offsets(points, bits, weight.dtype)
    if (groups := scales.shape[1]) == 1:
        codes, scales = weight.codes, scales[:, 0]
        codes = signed_bytes(codes) if bits == 8 else signed_nibbles(codes, bits, weight.columns)
        return Stack(codes, scales, zeros(scales) if offsets is None else offsets[:, 0])
    shifts = None
    if bits == 8:  # A byte less 128 is its two signed halves, the upper times 16, and 8 more.
        shifts = 8 * scales if offsets is None else (offsets + 8) * scales
        scales = torch.stack([scales, 16 * scales], -1).flatten(-2)
    elif offsets is not None:
        shifts = offsets * scales
    codes = signed_nibbles(weight.codes, bits, groups * weight.group)
    return Stack(codes, scales, zeros(scales), shifts, in_halves=bits == 8)


def joined(parts: list[Tensor], x: Tensor, rows: int, bias: Tensor | None) -> Tensor:
    """The result for `x`, from those of a matrix's parts."""
    out = (parts[0] if len(parts) == 1 else torch.cat(parts, -1))[:, :rows]
    out = out.contiguous() if bias is None else out + bias
    return out.view(*x.shape[:-1], rows).to(x.dtype)


def _offsets(points: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The operators add them to the signed codes."""
    return by_group(2 ** (bits - 1) - points.to(dtype))


def _takes(weight: Any) -> bool:
    return weight.bits in (4, 8) and fits(weight, weight.bits)


def _pack(zeros: Zeros, weight: Any) -> Any:
    packed: object
    if weight.codes.dim() == 3:
        packed = stack_of(zeros, weight, weight.bits, weight.zeros)
    else:
        packed = [matrix_of(weight, rows, weight.bits, weight.zeros) for rows in parts_of(weight)]
    order = None if weight.order is None else weight.order.long()
    return attrs.evolve(weight, codes=packed, scales=None, zeros=None, order=order, format=FORMAT)


def _linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).to(weight.dtype)
    if weight.order is not None:
        rows = rows.index_select(1, weight.order)
    return joined([part(rows) for part in weight.codes], x, weight.rows, bias)


def _grouped(x: Tensor, weight: Any, counts: Tensor) -> Tensor:
    if weight.order is not None:
        x = x.gather(1, weight.order.index_select(0, expert_of_rows(counts, len(x))))
    return joined([weight.codes(x, counts)], x, weight.rows, None)
