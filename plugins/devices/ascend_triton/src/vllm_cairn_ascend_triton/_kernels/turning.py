"""DeepSeek V4's rotation of the ends of heads, with the norm before it."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn_ascend_triton._kernels._entry_parts import (
    TILE,
    has_rows,
    inverse_rms,
    norm_of,
    scaled,
)
from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

WIDEST = 2048


@inlined
def turned(
    x: tl.tensor, angles: tl.tensor, sign: float, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Rotate the last `SPAN` of each row's `WIDTH` channels, and the others by no angle.

    The compiler gives pairs, and all that they were made of, much more room. So keep `x` small.
    """
    pairs, first = tl.arange(0, x.shape[1] // 2), angles - (WIDTH - SPAN) // 2
    turns = (pairs >= (WIDTH - SPAN) // 2) & (pairs < WIDTH // 2)
    cos = tl.load(first + pairs, turns, 1.0)[None, :]
    sin = sign * tl.load(first + SPAN // 2 + pairs, turns, 0.0)[None, :]
    real, imaginary = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    both = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    return tl.reshape(both, [x.shape[0], x.shape[1]])


@kernel(moves=lambda given: 2 * given.x.nbytes + len(given.x) * (8 + 4 * given.SPAN))
def turn_heads(
    x: tl.tensor,
    token_step: int,
    head_step: int,
    scale: tl.tensor,
    bias: tl.tensor,
    epsilon: float,
    positions: tl.tensor,
    angles: tl.tensor,
    earlier: int,
    sign: float,
    out: tl.tensor,
    tokens: int,
    heads: int,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENDS: tl.constexpr,
) -> None:
    """`out` has the strides of `x`, and may be it. Without a norm only the ends are written."""
    PLAIN: tl.constexpr = WIDTH - SPAN
    rows, pieces = tl.arange(0, HEADS)[:, None], tl.cdiv(heads, HEADS)
    channels, last = tl.arange(0, CHANNELS)[None, :], tl.arange(0, ENDS)[None, :]
    for item in range(tl.program_id(0), tokens * pieces, tl.num_programs(0)):
        token, first = item // pieces, item % pieces * HEADS
        start, live = token.to(tl.int64) * token_step + first * head_step, rows < heads - first
        source, target = x + start + rows * head_step, out + start + rows * head_step
        ends = tl.load(source + PLAIN + last, live & (last < SPAN), 0.0).to(tl.float32)
        if scale is not None:
            whole = tl.load(source + channels, live & (channels < WIDTH), 0.0).to(tl.float32)
            factor = inverse_rms(whole, epsilon, WIDTH)
            ends = scaled(ends * factor, scale, bias, PLAIN, WIDTH)
            if PLAIN > 0:
                whole = scaled(whole * factor, scale, bias, 0, WIDTH)
                tl.store(target + channels, whole, live & (channels < PLAIN))
        own = angles + tl.maximum(tl.load(positions + token) - earlier, 0) * SPAN
        tl.store(target + PLAIN + last, turned(ends, own, sign, SPAN, SPAN), live & (last < SPAN))


def _launch_turn(x: Tensor, norm: Any, turning: tuple[Any, ...], out: Tensor) -> None:
    tokens, heads, width = x.shape
    span, channels = turning[1].shape[1], next_power_of_2(width)
    ends = next_power_of_2(span)
    rows = min(next_power_of_2(heads), TILE // max(channels, 4 * ends))
    turn_heads[on_vector_cores(tokens * cdiv(heads, rows))](
        *(x, *x.stride()[:2], *norm_of(norm), *turning, out, tokens, heads),
        *(width, span, rows, channels, ends),
    )


def turn_ends(x: Tensor, positions: Tensor, angles: Tensor, earlier: int, undo: bool) -> None:
    ends = x[..., -angles.shape[1] :]
    _launch_turn(ends, None, (positions, angles, earlier, -1.0 if undo else 1.0), ends)


def _finish(x: Tensor, finish: Any) -> Tensor:
    out = torch.empty_like(x)
    _launch_turn(x, finish.norm, (finish.positions, finish.angles, 0, 1.0), out)
    return out


def takes_turn(x: Tensor, positions: Tensor, angles: Tensor, *_: object) -> bool:
    return has_rows(x) and can_turn(x.shape[2], positions, angles)


def _takes_finish(x: Tensor, finish: Any) -> bool:
    return x.is_contiguous() and takes_turn(x, finish.positions, finish.angles)


def can_turn(width: int, positions: Tensor, angles: Tensor) -> bool:
    """The buffer is filled in lines of 32 bytes, at which the angles must start."""
    is_aligned = width % 16 == angles.shape[1] % 16 == 0 and width <= WIDEST
    is_whole = positions.is_contiguous() and angles.is_contiguous()
    return is_aligned and is_whole and angles.dtype is torch.float32


_V4 = "vllm_cairn_deepseek_v4.ops"

KERNELS = [
    offer(f"{_V4}:turn_ends", turn_ends, takes_turn),
    offer(f"{_V4}:finish_heads", _finish, _takes_finish),
]
