"""Multiplying each head by its own small matrix, where it lies and into its place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn.ops import Weight
from vllm_cairn_ascend_triton._launching import kernel, offer, on_cube_cores

_TOKENS, _TILE = 64, 128
# For larger matrices, the copies around torch_npu's operator matter less than its own speed.
_LARGEST = 512 * 256


@kernel(multiplies=lambda a: 2 * a.out.numel() * a.INPUTS)
def per_head(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    tokens: int,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = (OUTPUTS + TILE - 1) // TILE
    lines, span = tl.arange(0, TOKENS)[:, None], tl.arange(0, TILE)
    across, down = span[None, :], span[:, None]
    items = tl.cdiv(tokens, TOKENS) * HEADS * tiles
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        first, head = item // (HEADS * tiles) * TOKENS, item // tiles % HEADS
        column = item % tiles * TILE
        source = x + first.to(tl.int64) * token_stride + head.to(tl.int64) * head_stride
        matrix = matrices + head * (INPUTS * OUTPUTS) + column
        lines_held, columns_held = lines < tokens - first, across < OUTPUTS - column
        sums = tl.zeros([TOKENS, TILE], tl.float32)
        for depth in range(0, INPUTS, TILE):
            inputs = source + depth + (lines * token_stride + across)
            weights = matrix + depth * OUTPUTS + (down * OUTPUTS + across)
            sums = tl.dot(
                tl.load(inputs, lines_held & (across < INPUTS - depth), 0.0),
                tl.load(weights, (down < INPUTS - depth) & columns_held, 0.0),
                sums,
            )
        target = out + (first.to(tl.int64) * HEADS + head) * OUTPUTS + column
        target += lines * (HEADS * OUTPUTS) + across
        tl.store(target, sums.to(out.dtype.element_ty), lines_held & columns_held)


def _per_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    tokens, heads, outputs = out.shape
    items = triton.cdiv(tokens, _TOKENS) * heads * triton.cdiv(outputs, _TILE)
    per_head[on_cube_cores(items)](
        x, weight.data, out, tokens, *x.stride()[:2], heads, x.shape[2], outputs, _TOKENS, _TILE
    )


def _takes(x: Tensor, weight: Weight, out: Tensor) -> bool:
    """The Ascend device packs them, as [heads, inputs, outputs]."""
    is_half = x.dtype is weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
    is_small = weight.format == "by_input" and weight.rows * weight.columns <= _LARGEST
    return is_half and is_small and x.stride(2) == 1 and out.is_contiguous()


KERNELS = [offer("vllm_cairn_mla.ops:per_head", _per_head, _takes)]
