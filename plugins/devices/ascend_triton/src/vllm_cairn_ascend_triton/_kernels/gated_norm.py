"""The gated norm that follows a recurrence."""

import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn_ascend_triton._kernels._recurrent_parts import FLOATS, is_dense, sigmoid
from vllm_cairn_ascend_triton._launching import kernel, offer, on_vector_cores

_TILE, _WIDEST = 4096, 8192


@kernel()
def gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    tokens: int,
    x_stride: int,
    gate_stride: int,
    epsilon: float,
    GATING: tl.constexpr,
    SHARES_SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    places, columns = tl.arange(0, TOKEN_TILE)[:, None, None], tl.arange(0, WIDTH_TILE)
    for item in range(tl.program_id(0), tl.cdiv(tokens, TOKEN_TILE) * TILES, tl.num_programs(0)):
        token = item // TILES * TOKEN_TILE
        heads = item % TILES * HEAD_TILE + tl.arange(0, HEAD_TILE)
        across = (heads[:, None] < HEADS) & (columns[None, :] < WIDTH)
        in_token = heads[:, None] * WIDTH + columns[None, :]
        at, mask = token.to(tl.int64), (places < tokens - token) & across[None, :, :]
        own = tl.load(x + at * x_stride + places * x_stride + in_token[None, :, :], mask, 0.0).to(
            tl.float32
        )
        z = tl.load(
            gate + at * gate_stride + places * gate_stride + in_token[None, :, :], mask, 0.0
        ).to(tl.float32)
        gated = own * sigmoid(z)
        if GATING != "sigmoid":
            gated *= z
        if GATING == "silu_first":
            own = gated
        gated *= (1 / tl.sqrt(tl.sum(own * own, 2) / WIDTH + epsilon))[:, :, None]
        if SHARES_SCALE:
            gated *= tl.load(scale + columns, columns < WIDTH, 0.0)[None, None, :]
        else:
            gated *= tl.load(scale + in_token, across, 0.0)[None, :, :]
        result = out + at * (HEADS * WIDTH) + places * (HEADS * WIDTH) + in_token[None, :, :]
        tl.store(result, gated.to(out.dtype.element_ty), mask)


def _norm(x: Tensor, gate: Tensor, scale: Tensor, epsilon: float, gating: str) -> Tensor:
    (tokens, heads, width), out = x.shape, x.new_empty(x.shape)
    width_tile = max(16, next_power_of_2(width))
    head_tile = min(next_power_of_2(heads), max(1, _TILE // width_tile))
    token_tile = max(1, _TILE // (head_tile * width_tile))
    gated_norm[on_vector_cores(cdiv(tokens, token_tile) * cdiv(heads, head_tile))](
        *(x, gate, scale, out, tokens, x.stride(0), gate.stride(0), float(epsilon)),
        *(gating, len(scale) == 1, heads, width, token_tile, head_tile, width_tile),
    )
    return out


def _takes(x: Tensor, gate: Tensor, scale: Tensor, epsilon: float, gating: str) -> bool:
    known = gating in ("silu", "sigmoid", "silu_first") and x.dtype in FLOATS
    dense = is_dense(x) and is_dense(gate) and scale.is_contiguous()
    return known and dense and x.shape[2] <= _WIDEST


KERNELS = [offer("vllm_cairn_mamba.ops:gated_norm", _norm, _takes)]
