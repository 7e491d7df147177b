"""Packed weights, in the format that products.h describes, and multiplying by them."""

import torch
from torch.nn import functional

from vllm_cairn.ops import Weight
from vllm_cairn_cpu._memory import allocate_weights
from vllm_cairn_cpu._native import DTYPES, Field, Library
from vllm_cairn_cpu._signature import Signature

GROUP, DEPTH, INT8_DEPTH = 64, 32, 64
FORMAT = "cpu-panels"
# The format of a Weight that stands for another plugin's quantized one, within these kernels.
INT8 = "cpu-int8"
_STORED = {FORMAT: tuple(DTYPES), INT8: (torch.int8,)}
TYPES = DTYPES | {torch.uint8: 3, torch.int8: 4}  # With kUint8 and kInt8.
_NO_SCALING = None, None, 1, 0.0, 0.0
# A large matrix is packed in slices, so that no third copy of it ever exists.
_ROWS_AT_ONCE = 64 * GROUP

_MATRIX = Signature(matrix="T[rows columns]/")
_STACK = Signature(stack="T[matrices rows columns]/")
_LINEAR = Signature(
    columns="columns",
    rows="rows",
    matrices="matrices",
    x="T[... columns]/",
    bias="any?[rows]/",
)
_GROUPED = Signature(
    columns="columns",
    matrices="matrices",
    x="T[tokens* columns]/",
    counts="i64[counted*]",
    where=lambda n: n.counted <= n.matrices,
)
_EMBED = Signature(matrices="matrices", tokens="any[...]/")


def can_pack(matrix: torch.Tensor, embeds: bool) -> bool:
    return _MATRIX.fits(matrix)


def can_pack_stack(stack: torch.Tensor) -> bool:
    return _STACK.fits(stack)


def is_packed(x: torch.Tensor, weight: Weight, *_: object) -> bool:
    return weight.format == FORMAT


def matrices_in(weight: Weight) -> int:
    """How many whole matrices of its rows and columns a packed weight holds."""
    data, rows, columns = weight.data, weight.rows, weight.columns
    depth = columns + -columns % (INT8_DEPTH if data.dtype is torch.int8 else DEPTH)
    size = (rows + -rows % GROUP) * depth
    usable = data.dtype in _STORED[weight.format] and data.is_cpu and data.is_contiguous()
    return data.numel() // size if usable and size > 0 else 0


def linear(
    library: Library,
    x: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    scaling: tuple[Field, ...] = _NO_SCALING,
) -> torch.Tensor:
    _LINEAR.require(weight.columns, weight.rows, matrices_in(weight), x, bias)
    _check_result(dtype)
    rows = by_rows(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
    if bias is not None:
        bias = bias.to(x.dtype).contiguous()
    out = torch.empty((*x.shape[:-1], weight.rows), dtype=dtype)
    library.launch("linear", *product(rows, weight, bias, out, weight.rows, scaling), rows.shape[0])
    return out


def grouped_linear(
    library: Library,
    x: torch.Tensor,
    weight: Weight,
    counts: torch.Tensor,
    scaling: tuple[Field, ...] = _NO_SCALING,
) -> torch.Tensor:
    _GROUPED.require(weight.columns, matrices_in(weight), x, counts)
    out = torch.empty(len(x), weight.rows, dtype=x.dtype)
    fields = product(by_rows(x), weight, None, out, weight.rows, scaling)
    library.launch("grouped_linear", *fields, counts, len(counts), len(x))
    return out


def check_embed(tokens: torch.Tensor, weight: Weight) -> None:
    _EMBED.require(matrices_in(weight), tokens)
    _check_result(weight.dtype)


def _check_result(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"The CPU's kernel cannot give {dtype}.")


def pack(matrices: torch.Tensor, lanes: int) -> Weight:
    """One [rows, columns] matrix, or a stack of them."""
    rows, columns = matrices.shape[-2:]
    dtype = matrices.dtype
    if dtype is torch.float32 and all(
        torch.equal(piece.bfloat16().float(), piece) for piece in _slices(matrices)
    ):
        dtype = torch.bfloat16
    packed = _panels(matrices, dtype, DEPTH, lanes, run=2 if dtype is torch.bfloat16 else 1)
    return Weight(packed, rows, columns, matrices.dtype, FORMAT)


def _slices(matrices: torch.Tensor) -> list[torch.Tensor]:
    stack = matrices if matrices.dim() == 3 else matrices[None]
    return [piece for matrix in stack for piece in matrix.split(_ROWS_AT_ONCE)]


def _panels(
    matrices: torch.Tensor, dtype: torch.dtype, step: int, lanes: int, run: int
) -> torch.Tensor:
    slices, columns = _slices(matrices), matrices.shape[-1]
    depth = columns + -columns % step
    sizes = [(len(piece) + -len(piece) % GROUP) * depth for piece in slices]
    packed = allocate_weights(sum(sizes) * dtype.itemsize).view(dtype)
    for source, target in zip(slices, packed.split(sizes), strict=True):
        padded = functional.pad(source, (0, depth - columns, 0, -len(source) % GROUP))
        panels = padded.reshape(-1, 2 * lanes, depth // run, run).transpose(1, 2)
        target.view(panels.shape).copy_(panels)
    return packed


def pack_int8(codes: torch.Tensor, lanes: int) -> torch.Tensor:
    """One int8 matrix, or a stack of them."""
    return _panels(codes, torch.int8, INT8_DEPTH, lanes, run=4).bitwise_xor_(-128)


def product(
    x: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    stride: int,
    scaling: tuple[Field, ...] = _NO_SCALING,
) -> tuple[Field, ...]:
    """The fields of a Product. A row of `out` starts every `stride` elements."""
    return (
        *(x, DTYPES[x.dtype], x.stride(0)),
        *(weight.data, TYPES[weight.data.dtype], weight.rows, weight.columns, bias),
        *(out, DTYPES[out.dtype], stride),
        *scaling,
    )


def by_rows(x: torch.Tensor) -> torch.Tensor:
    """`x`, with its last dimension contiguous."""
    return x if x.stride(-1) == 1 else x.contiguous()
