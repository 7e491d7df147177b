"""Packed weights, in the format that linear.cpp describes."""

import torch
from torch.nn import functional

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._memory import allocate
from vllm_cairn_cpu._native import DTYPES, Library

GROUP = 64
_FORMAT = "cpu-panels"
# A vocabulary's matrix is packed in slices, so that no third copy of it ever exists.
_ROWS_AT_ONCE = 64 * GROUP


def kernels(library: Library) -> list[Kernel]:
    def pack_weight(matrix: torch.Tensor, embeds: bool) -> Weight:
        rows, columns = matrix.shape
        return Weight(_pack(matrix, library.lanes), rows, columns, matrix.dtype, _FORMAT)

    def linear(
        x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        if x.shape[-1] != weight.columns:
            raise ValueError(f"A weight of {weight.columns} columns got {tuple(x.shape)} as input.")
        rows = x if x.dim() == 2 else x.reshape(-1, weight.columns)
        if rows.stride(1) != 1:
            rows = rows.contiguous()
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()
        out = torch.empty((*x.shape[:-1], weight.rows), dtype=dtype)
        library.launch(
            "linear",
            *(rows, DTYPES[x.dtype], rows.stride(0)),
            *(weight.data, DTYPES[weight.data.dtype], bias),
            *(out, DTYPES[dtype]),
            *(rows.shape[0], weight.rows, weight.columns),
        )
        return out

    def embed(tokens: torch.Tensor, weight: Weight) -> torch.Tensor:
        out = torch.empty((*tokens.shape, weight.columns), dtype=weight.dtype)
        library.launch(
            "embed",
            *(tokens.long().contiguous(), weight.data, DTYPES[weight.data.dtype]),
            *(out, DTYPES[weight.dtype]),
            *(tokens.numel(), weight.rows, weight.columns),
        )
        return out

    def is_packed(x: torch.Tensor, weight: Weight, *_: object) -> bool:
        return weight.format == _FORMAT

    return [
        Kernel("pack_weight", "cpu", pack_weight, lambda m, _: m.dtype in DTYPES and m.numel() > 0),
        Kernel("linear", "cpu", linear, is_packed),
        Kernel("embed", "cpu", embed, is_packed),
    ]


def _pack(matrix: torch.Tensor, lanes: int) -> torch.Tensor:
    slices = matrix.split(_ROWS_AT_ONCE)
    dtype = matrix.dtype
    if dtype is torch.float32 and all(torch.equal(s.bfloat16().float(), s) for s in slices):
        dtype = torch.bfloat16
    rows, columns = matrix.shape
    padded_rows, depth = rows + -rows % GROUP, columns + -columns % lanes
    packed = allocate(padded_rows * depth * dtype.itemsize).view(dtype)
    for source, target in zip(slices, packed.split(_ROWS_AT_ONCE * depth), strict=True):
        padded = functional.pad(source, (0, depth - columns, 0, -len(source) % GROUP))
        halves = padded.reshape(-1, 2, lanes, depth)
        panels = (
            halves.permute(0, 3, 2, 1) if dtype is torch.bfloat16 else halves.permute(0, 3, 1, 2)
        )
        target.view(panels.shape).copy_(panels)
    return packed
