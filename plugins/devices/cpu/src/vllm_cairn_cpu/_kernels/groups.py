"""Weights with a scale for each group of inputs, in the format that groups.h describes."""

import enum
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels import _panels
from vllm_cairn_cpu._memory import allocate_weights
from vllm_cairn_cpu._native import Library
from vllm_cairn_cpu._signature import Signature

_MOST_INT8_COLUMNS = 1 << 17  # With more, the sum of a row's inputs is not exact in fp32.
_SCALES_AT_ONCE = 1 << 20
_FP4_GROUP = 32


class Codes(enum.IntEnum):
    """The numbers are those of Codes in groups.h."""

    NIBBLES, BYTES, FP4, NIBBLES_FOR_INT8 = range(4)


@attrs.frozen
class _Layout:
    """What a packed weight has in place of its scales, which lie among its codes."""

    grouping: tuple[int, int, int, int]  # The fields of a Grouping.
    matrix_bytes: int
    mixing: int


_PLAIN = Signature(
    codes="u8[... rows bytes]/",
    scales="any[... rows groups]/",
    zeros="u8?[... rows groups]/",
    rows="rows",
    columns="columns",
    bits="bits",
    group="group",
    where=lambda n: (
        n.dimensions <= 3
        and n.columns * n.bits == 8 * n.bytes
        and n.groups == -(-n.columns // n.group)
        and (n.groups == 1 or n.group % _panels.DEPTH == 0)
    ),
)
_PACKED = Signature(
    size="size",
    columns="columns",
    codes="u8[matrices size]",
    order="i32?[... columns]",
)
_ROUNDING = Signature(
    values="f32[blocks columns rows*]",
    passing="f32[blocks takers givers]",
    where=lambda n: n.columns == n.takers == n.givers == 64,
)
_LINEAR = Signature(inputs="inputs", rows="rows", x="T[... inputs]/", bias="any?[rows]/")
_GROUPED = Signature(
    inputs="inputs",
    matrices="matrices",
    x="T[tokens* inputs]/",
    counts="i64[counted*]",
    where=lambda n: n.counted <= n.matrices,
)


def kernels(library: Library) -> list[Kernel]:
    def pack_wna16(weight: Any) -> Any:
        codes = Codes.NIBBLES if weight.bits == 4 else Codes.BYTES
        order = None if weight.order is None else weight.order.int().contiguous()
        packed = _pack(library, weight, codes, weight.group, weight.zeros)
        return attrs.evolve(packed, zeros=None, order=order)

    def pack_int4(weight: Any) -> Any:
        return _pack(library, weight, Codes.NIBBLES_FOR_INT8, weight.group, mixing=weight.mixing)

    def round_to_int4(values: Tensor, passing: Tensor) -> tuple[Tensor, Tensor]:
        blocks, _, rows = values.shape
        codes, scales = torch.empty_like(values), values.new_empty(blocks, 2, rows)
        library.launch("round_to_int4", values, passing, codes, scales, blocks, rows)
        return codes, scales

    def pack_mxfp4(weight: Any) -> Any:
        return _pack(library, weight, Codes.FP4, _FP4_GROUP)

    linear, grouped = partial(_linear, library), partial(_grouped, library)
    return [
        Kernel("vllm_cairn_wna16.ops:pack_wna16", "cpu", pack_wna16, _takes_wna16),
        Kernel("vllm_cairn_wna16.ops:wna16_linear", "cpu", linear, _panels.is_packed),
        Kernel("vllm_cairn_wna16.ops:wna16_grouped_linear", "cpu", grouped, _panels.is_packed),
        Kernel("vllm_cairn_w4a8.ops:round_to_int4", "cpu", round_to_int4, _ROUNDING.fits),
        Kernel("vllm_cairn_w4a8.ops:pack_int4", "cpu", pack_int4, _takes_int4),
        Kernel("vllm_cairn_w4a8.ops:int4_linear", "cpu", linear, _panels.is_packed),
        Kernel("vllm_cairn_w4a8.ops:int4_grouped_linear", "cpu", grouped, _panels.is_packed),
        Kernel("vllm_cairn_mxfp4.ops:pack_mxfp4", "cpu", pack_mxfp4, _takes_mxfp4),
        Kernel("vllm_cairn_mxfp4.ops:mxfp4_linear", "cpu", linear, _panels.is_packed),
        Kernel("vllm_cairn_mxfp4.ops:grouped_mxfp4", "cpu", grouped, _panels.is_packed),
    ]


def _fits(weight: Any, bits: int, group: int, scales: torch.dtype, zeros: Any = None) -> bool:
    tensors = weight.codes, weight.scales, zeros
    fits = _PLAIN.fits(*tensors, weight.rows, weight.columns, bits, group)
    return fits and weight.scales.dtype is scales and weight.codes.numel() > 0


def _takes_wna16(weight: Any) -> bool:
    bits = weight.bits
    return bits in (4, 8) and _fits(weight, bits, weight.group, torch.float32, weight.zeros)


def _takes_int4(weight: Any) -> bool:
    fits = weight.columns <= _MOST_INT8_COLUMNS and _panels.INT8_DEPTH % weight.mixing == 0
    return bool(fits and _fits(weight, 4, weight.group, torch.float32))


def _takes_mxfp4(weight: Any) -> bool:
    return _fits(weight, 4, _FP4_GROUP, torch.uint8)


def _narrowest(scales: Tensor) -> torch.dtype:
    """The smallest dtype that holds them exactly."""
    pieces = scales.view(-1).split(_SCALES_AT_ONCE)
    for dtype in (torch.bfloat16, torch.float16) if scales.is_floating_point() else ():
        if not any((piece.to(dtype) != piece).any() for piece in pieces):
            return dtype
    return scales.dtype


def _pack(
    library: Library, weight: Any, codes: Codes, group: int, zeros: Any = None, mixing: int = 1
) -> Any:
    rows, columns, scales = weight.rows, weight.columns, weight.scales.contiguous()
    groups, depth, dtype = scales.shape[-1], columns + -columns % _panels.DEPTH, _narrowest(scales)
    span = group if groups > 1 else depth
    grouping = int(codes), _panels.TYPES[dtype], int(zeros is not None), span
    headers = groups * (dtype.itemsize + (zeros is not None))
    size = (rows + -rows % _panels.GROUP) * (headers + depth // (1 if codes is Codes.BYTES else 2))
    matrices = scales.numel() // (rows * groups)
    packed = allocate_weights(matrices * size).view(matrices, size)
    library.launch(
        "pack_groups",
        *(weight.codes.contiguous(), scales, None if zeros is None else zeros.contiguous()),
        *(*grouping, packed, matrices, rows, columns),
    )
    layout = _Layout(grouping, size, mixing)
    return attrs.evolve(weight, codes=packed, scales=layout, format=_panels.FORMAT)


def _linear(library: Library, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    _LINEAR.require(_inputs(x, weight), weight.rows, x, bias)
    out = torch.empty((*x.shape[:-1], weight.rows), dtype=x.dtype)
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    _multiply(library, x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), weight, bias, out, None)
    return out


def _grouped(library: Library, x: Tensor, weight: Any, counts: Tensor) -> Tensor:
    _GROUPED.require(_inputs(x, weight), len(weight.codes), x, counts)
    out = torch.empty(len(x), weight.rows, dtype=x.dtype)
    _multiply(library, x, weight, None, out, counts)
    return out


def _inputs(x: Tensor, weight: Any) -> int:
    """How wide `x` must be. It checks the weight, whose tensors can be replaced."""
    order = getattr(weight, "order", None)
    _PACKED.require(weight.scales.matrix_bytes, weight.columns, weight.codes, order)
    if order is None or not x.dim():
        return int(weight.columns)
    if order.numel() != len(weight.codes) * weight.columns:
        raise ValueError("An order must have one entry for each column of each matrix.")
    return x.shape[-1]


def _multiply(
    library: Library, x: Tensor, weight: Any, bias: Tensor | None, out: Tensor, counts: Any
) -> None:
    panels = Weight(weight.codes, weight.rows, weight.columns, x.dtype)
    library.launch(
        "group_product",
        *_panels.product(_panels.by_rows(x), panels, bias, out, weight.rows),
        *(*weight.scales.grouping, weight.scales.mixing, getattr(weight, "order", None)),
        *(x.shape[1], counts, 1 if counts is None else len(counts), x.shape[0]),
    )
