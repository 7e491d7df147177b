"""Packed weights, in the format that products.h describes."""

import torch
from torch.nn import functional

from vllm_cairn.ops import Weight
from vllm_cairn_cpu._memory import allocate_weights
from vllm_cairn_cpu._native import DTYPES, Field

GROUP, DEPTH = 64, 32
FORMAT = "cpu-panels"
_FP4 = 3
# A large matrix is packed in slices, so that no third copy of it ever exists.
_ROWS_AT_ONCE = 64 * GROUP


def can_pack(matrices: torch.Tensor, *_: object) -> bool:
    return matrices.dtype in DTYPES and matrices.numel() > 0


def is_packed(x: torch.Tensor, weight: Weight, *_: object) -> bool:
    return weight.format == FORMAT


def pack(matrices: torch.Tensor, lanes: int) -> Weight:
    """One [rows, columns] matrix, or a stack of them."""
    rows, columns = matrices.shape[-2:]
    stack = matrices if matrices.dim() == 3 else matrices[None]
    slices = [piece for matrix in stack for piece in matrix.split(_ROWS_AT_ONCE)]
    dtype = matrices.dtype
    if dtype is torch.float32 and all(torch.equal(s.bfloat16().float(), s) for s in slices):
        dtype = torch.bfloat16
    depth = columns + -columns % DEPTH
    sizes = [(len(piece) + -len(piece) % GROUP) * depth for piece in slices]
    packed = allocate_weights(sum(sizes) * dtype.itemsize).view(dtype)
    run = 2 if dtype is torch.bfloat16 else 1
    for source, target in zip(slices, packed.split(sizes), strict=True):
        padded = functional.pad(source, (0, depth - columns, 0, -len(source) % GROUP))
        panels = padded.reshape(-1, 2 * lanes, depth // run, run).transpose(1, 2)
        target.view(panels.shape).copy_(panels)
    return Weight(packed, rows, columns, matrices.dtype, FORMAT)


def pack_fp4(codes: torch.Tensor, scales: torch.Tensor, lanes: int) -> torch.Tensor:
    """A stack of MXFP4 matrices."""
    count, rows, width = len(codes), codes.shape[1], codes.shape[2] + scales.shape[2]
    packed = allocate_weights(count * (rows + -rows % GROUP) * width).view(
        count, -1, width, 2 * lanes
    )
    for target, *parts in zip(packed, codes, scales, strict=True):
        padded = functional.pad(torch.cat(parts, dim=1), (0, 0, 0, -rows % GROUP))
        target.copy_(padded.view(-1, 2 * lanes, width).mT)
    return packed


def product(
    x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, out: torch.Tensor, stride: int
) -> tuple[Field, ...]:
    """The fields of a Product. A row of `out` starts every `stride` elements."""
    if x.shape[-1] != weight.columns:
        raise ValueError(f"A weight of {weight.columns} columns got {tuple(x.shape)} as input.")
    stored = _FP4 if weight.data.dtype is torch.uint8 else DTYPES[weight.data.dtype]
    return (
        *(x, DTYPES[x.dtype], x.stride(0)),
        *(weight.data, stored, weight.rows, weight.columns, bias),
        *(out, DTYPES[out.dtype], stride),
    )


def by_rows(x: torch.Tensor) -> torch.Tensor:
    """`x`, with its last dimension contiguous."""
    return x if x.stride(-1) == 1 else x.contiguous()
