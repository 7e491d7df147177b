"""One kernel for what goes row by row: a norm or a gate, and then rounding to int8."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn_ascend_triton._launching import (
    inlined,
    kernel,
    on_cube_cores,
    on_vector_cores,
)

WIDEST = 8192
MIXING = 64
_TILE = 4096


@inlined
def _mixed(y: tl.tensor, dtype: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Hadamard's matrix is negative where the numbers of the row and column share odd many bits."""
    bits = tl.arange(0, 64)[:, None] & tl.arange(0, 64)[None, :]
    bits = bits ^ (bits >> 4)
    bits = bits ^ (bits >> 2)
    signs = (1 - 2 * ((bits ^ (bits >> 1)) & 1)).to(tl.float32).to(dtype)
    # Part of the factor comes first: 3.2 cannot lower a product of a tile that is only reshaped.
    runs = tl.reshape((y * 0.125).to(dtype), [ROWS * TILE // 64, 64])
    return tl.reshape(tl.dot(runs, signs) * 0.125, [ROWS, TILE])


@inlined
def _whole(y: tl.tensor) -> tl.tensor:
    """The nearest whole number: above 2 ** 23, fp32 has no others."""
    return (y + 12582912.0) - 12582912.0


def _moved(a: Any) -> float:
    live = a.rows if a.expert_counts is None else float(a.expert_counts.sum())
    sized = (each for each in (a.x, a.residual, a.out, a.total) if each is not None)
    scale = 0 if a.scale is None else a.scale.nbytes
    return float(sum(each.nbytes for each in sized) * live / a.rows + scale + 4 * live)


@kernel(_moved, lambda a: 2 * MIXING * a.out.numel() * a.MIXES)
def by_rows(
    x: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    expert_counts: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    steps: tl.tensor,
    rows: int,
    row_stride: int,
    head_stride: int,
    epsilon: float,
    step: float,
    offset: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    WORDS: tl.constexpr,
    WORD_TILE: tl.constexpr,
    NORMS: tl.constexpr,
    GATES: tl.constexpr,
    MIXES: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    live = rows
    if expert_counts is not None:
        words = tl.arange(0, WORD_TILE)  # Each int64 is read as two int32, of which one is zero.
        counts = tl.load(expert_counts + words, words < WORDS, 0)
        live = tl.sum(counts.to(tl.float32), 0).to(tl.int32)
    lines, columns = tl.arange(0, ROWS), tl.arange(0, TILE)
    for item in range(tl.program_id(0), tl.cdiv(live, ROWS) * HEADS, tl.num_programs(0)):
        first, head = item // HEADS * ROWS, item % HEADS
        mask = (lines[:, None] < live - first) & (columns[None, :] < WIDTH)
        source = x + first.to(tl.int64) * row_stride + head.to(tl.int64) * head_stride
        given = lines[:, None] * row_stride + columns[None, :]
        start = (first.to(tl.int64) * HEADS + head) * WIDTH
        places = lines[:, None] * (HEADS * WIDTH) + columns[None, :]
        y = tl.load(source + given, mask, 0.0).to(tl.float32)
        if residual is not None:
            y += tl.load(residual + start + places, mask, 0.0).to(tl.float32)
            tl.store(total + start + places, y.to(x.dtype.element_ty), mask)
        if GATES:
            y *= tl.sigmoid(y) * tl.load(source + WIDTH + given, mask, 0.0).to(tl.float32)
        if NORMS:
            y *= (1 / tl.sqrt(tl.sum(y * y, 1) * (1 / WIDTH) + epsilon))[:, None]
        if scale is not None:
            y *= tl.load(scale + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
        if MIXES:
            y = _mixed(y, x.dtype.element_ty, ROWS, TILE)
        if steps is not None:
            own = tl.maximum(tl.max(tl.abs(y), 1), 1e-30) / 127
            tl.store(steps + first + lines, own, lines < live - first)
            y = _whole(y / own[:, None])
        elif ROUNDS:
            y = _whole(tl.minimum(tl.maximum(y / step + offset, -128.0), 127.0))
        if ROUNDS and not MIXES:
            y = tl.reshape(tl.reshape(y, [ROWS * TILE]).to(tl.int8), [ROWS, TILE])
        tl.store(out + start + places, y.to(out.dtype.element_ty), mask)


def _tile(width: int, rounds: bool, mixes: bool) -> tuple[int, int]:
    """Rows and columns, as they fit the buffer under Huawei's compilers."""
    columns = triton.next_power_of_2(width)
    rows = min(64, max(1, _TILE // columns >> mixes))
    if mixes and columns > MIXING:  # 3.2 overflows with more rows of several runs each.
        return min(rows, 4), max(columns, 4 * MIXING)
    # A cast to int8 pads a tile to 32 rows, unless it is flat.
    return 1 if rounds and not mixes and rows < 32 else rows, columns


def launch(
    x: Tensor,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    epsilon: float | None = None,
    *,
    gates: bool = False,
    weight: Any = None,
    counts: Tensor | None = None,
) -> tuple[Any, Tensor | None]:
    """The result, as an int8 `weight` wants it if there is one, and the sum with a `residual`.

    It is a norm if there is an `epsilon`. With `counts`, later rows than theirs are left unset.
    """
    shape = *x.shape[:-1], x.shape[-1] // (1 + gates)
    # A weight takes each row alone, and rows that lie evenly need not be told apart by head.
    by_heads = weight is None and x.dim() == 3 and x.stride(0) != x.shape[1] * x.stride(1)
    x = x if by_heads else x.reshape(-1, 1, x.shape[-1])
    rows, heads, _ = x.shape
    out = x.new_empty(shape, dtype=x.dtype if weight is None else torch.int8)
    total = None if residual is None else x.new_empty(shape)
    is_dynamic, mixes = weight and weight.input_scale is None, bool(weight and weight.mixing > 1)
    steps = x.new_empty(shape[:-1], dtype=torch.float32) if is_dynamic else None
    fixed = (weight.input_scale, weight.input_offset) if weight and not is_dynamic else (1, 0)
    together, tile = _tile(shape[-1], weight is not None, mixes)
    length = 1 if counts is None else 2 * len(counts)
    grid = (on_cube_cores if mixes else on_vector_cores)(triton.cdiv(rows, together) * heads)
    words = None if counts is None else counts.view(torch.int32)
    by_rows[grid](
        *(x, residual, scale, words, out, total, steps, rows, x.stride(0), x.stride(1)),
        *(float(epsilon or 0), *map(float, fixed), heads, shape[-1], together, tile),
        *(length, triton.next_power_of_2(length)),
        *(epsilon is not None, gates, mixes, weight is not None),
        multibuffer=bool(mixes or not weight or tile < WIDEST),
    )
    return out if weight is None else (out, steps), total
