"""Rotating queries and keys in one launch, after a norm of each head if there is one."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn import deferred
from vllm_cairn.ops import HeadNorm, Rotary
from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

_TILE, _MOST_HEADS, _WIDEST = 4096, 8, 1024


@inlined
def _part(
    source: tl.tensor,
    scale: tl.tensor,
    factors: tl.tensor,
    held: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Some channels of [tokens, heads, 1] pointers, normed if there is a scale."""
    columns = tl.arange(0, TILE)[None, None, :]
    x = tl.load(source + START + columns, held & (columns < COUNT), 0.0).to(tl.float32)
    if scale is not None:
        x *= factors * tl.load(scale + START + columns, columns < COUNT, 0.0).to(tl.float32)
    return x


@inlined
def _put(
    target: tl.tensor, x: tl.tensor, held: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> None:
    columns = tl.arange(0, TILE)[None, None, :]
    tl.store(target + columns, x.to(target.dtype.element_ty), held & (columns < COUNT))


@inlined
def _turn(
    x: tl.tensor,
    scale: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    program: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ADJACENT: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    runs = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    lines, heads = tl.arange(0, TOKEN_TILE)[:, None, None], tl.arange(0, HEAD_TILE)[None, :, None]
    pairs = tl.arange(0, HALF_TILE)[None, None, :]
    for item in range(program, tl.cdiv(tokens, TOKEN_TILE) * runs, tl.num_programs(0)):
        first, head = item // runs * TOKEN_TILE, item % runs * HEAD_TILE
        held = (lines < tokens - first) & (heads < HEADS - head)
        source = x + first.to(tl.int64) * token_stride + head * head_stride
        source += lines * token_stride + heads * head_stride
        target = out + (first.to(tl.int64) * HEADS + head) * WIDTH
        target += lines * (HEADS * WIDTH) + heads * WIDTH
        own = angles + first * (2 * HALF) + (lines * (2 * HALF) + pairs)
        known = (lines < tokens - first) & (pairs < HALF)
        cos = tl.load(own, known, 0.0).to(tl.float32)
        sin = tl.load(own + HALF, known, 0.0).to(tl.float32)
        factors = epsilon
        if scale is not None:
            whole = _part(source, None, factors, held, 0, WIDTH, TILE)
            factors = (1 / tl.sqrt(tl.sum(whole * whole, 2) * (1 / WIDTH) + epsilon))[:, :, None]
        if ADJACENT:
            both = _part(source, scale, factors, held, 0, 2 * HALF, 2 * HALF_TILE)
            real, imaginary = tl.split(tl.reshape(both, [TOKEN_TILE, HEAD_TILE, HALF_TILE, 2]))
            both = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
            both = tl.reshape(both, [TOKEN_TILE, HEAD_TILE, 2 * HALF_TILE])
            _put(target, both, held, 2 * HALF, 2 * HALF_TILE)
        else:
            real = _part(source, scale, factors, held, 0, HALF, HALF_TILE)
            imaginary = _part(source, scale, factors, held, HALF, HALF, HALF_TILE)
            _put(target, real * cos - imaginary * sin, held, HALF, HALF_TILE)
            _put(target + HALF, real * sin + imaginary * cos, held, HALF, HALF_TILE)
        if WIDTH > 2 * HALF:
            rest = _part(source, scale, factors, held, 2 * HALF, WIDTH - 2 * HALF, TILE)
            _put(target + 2 * HALF, rest, held, WIDTH - 2 * HALF, TILE)


@kernel()
def rotate(
    query: tl.tensor,
    query_scale: tl.tensor,
    query_out: tl.tensor,
    query_stride: int,
    query_head_stride: int,
    query_epsilon: float,
    QUERY_HEADS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    key: tl.tensor,
    key_scale: tl.tensor,
    key_out: tl.tensor,
    key_stride: int,
    key_head_stride: int,
    key_epsilon: float,
    KEY_HEADS: tl.constexpr,
    KEY_TILE: tl.constexpr,
    angles: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ADJACENT: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    # fmt: off
    _turn(
        query, query_scale, angles, query_out, tl.program_id(0), tokens,
        query_stride, query_head_stride, query_epsilon,
        QUERY_HEADS, WIDTH, HALF, ADJACENT, TOKEN_TILE, QUERY_TILE, TILE, HALF_TILE,
    )
    if key is not None:  # From the last program down, as the first ones have the most queries.
        _turn(
            key, key_scale, angles, key_out, tl.num_programs(0) - 1 - tl.program_id(0), tokens,
            key_stride, key_head_stride, key_epsilon,
            KEY_HEADS, WIDTH, HALF, ADJACENT, TOKEN_TILE, KEY_TILE, TILE, HALF_TILE,
        )
    # fmt: on


def _angles(positions: Tensor, rotary: Rotary) -> Tensor:
    """Each token's, for all layers at once. So the kernel reads nothing but whole tiles."""
    key = positions.data_ptr(), positions.shape, rotary.angles.data_ptr(), id(rotary.axes)
    # They are kept with it, or their addresses could come to mean other tensors.
    return deferred.once(key, lambda: (rotary.at(positions), positions, rotary))[0]


def _pair(
    query: Tensor,
    key: Tensor | None,
    positions: Tensor,
    rotary: Rotary,
    query_norm: HeadNorm | None,
    key_norm: HeadNorm | None,
) -> tuple[Any, Any]:
    (tokens, _, width), half = query.shape, rotary.angles.shape[1] // 2
    tile = triton.next_power_of_2(width)

    def side(x: Tensor | None, norm: HeadNorm | None) -> tuple[Any, ...]:
        if x is None:
            return None, None, None, 0, 0, 0.0, 0, 1
        (scale, epsilon), heads = norm or (None, 0), x.shape[1]
        together = min(triton.next_power_of_2(heads), _MOST_HEADS, _TILE // tile)
        return x, scale, x.new_empty(x.shape), *x.stride()[:2], float(epsilon), heads, together

    sides = side(query, query_norm), side(key, key_norm)
    token_tile = min(16, _TILE // tile // max(each[-1] for each in sides))
    items = triton.cdiv(tokens, token_tile) * sum(triton.cdiv(*each[-2:]) for each in sides)
    rotate[on_vector_cores(items)](
        *(*sides[0], *sides[1], _angles(positions, rotary), tokens, width, half, rotary.adjacent),
        *(token_tile, tile, triton.next_power_of_2(half)),
    )
    return sides[0][2], sides[1][2]


def _takes(x: Tensor | None) -> bool:
    if x is None:
        return True
    is_half = x.dtype in (torch.float16, torch.bfloat16)
    return is_half and x.numel() > 0 and x.stride(2) == 1 and x.shape[2] <= _WIDEST


def _one(x: Tensor, positions: Tensor, angles: Tensor, adjacent: bool) -> Any:
    return _pair(x, None, positions, Rotary(angles, adjacent), None, None)[0]


KERNELS = [
    offer("rope_pair", _pair, lambda query, key, *_: _takes(query) and _takes(key)),
    offer("rope", _one, lambda x, *_: _takes(x)),
]
