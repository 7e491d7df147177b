"""The short causal convolution, and its windows.

A row's first tokens go one by one, with the window in registers. That is all of a short row. The
rest of a longer one needs no window, so its tiles are independent.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn_ascend_triton._kernels._recurrent_parts import (
    FLOATS,
    is_dense,
    row_lengths,
    sigmoid,
    turn_after,
)
from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

_MOST_PAST = 3
_CHANNELS_OF_A_TOKEN = 1024
_TILE = 16, 256


@inlined
def _aged(
    end: tl.tensor, stride: int, AGE: tl.constexpr, PAST: tl.constexpr, mask: tl.tensor
) -> tl.tensor:
    """The row so far before `end`, in fp32, or zeros if the filter does not reach it."""
    if AGE <= PAST:
        row = tl.load(end - AGE * stride, mask, 0.0).to(tl.float32)
    else:
        row = tl.zeros(mask.shape, tl.float32)
    return row


@inlined
def _keep(
    end: tl.tensor,
    third: tl.tensor,
    second: tl.tensor,
    last: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
) -> None:
    kind = end.dtype.element_ty
    tl.store(end - CHANNELS, last.to(kind), mask)
    if PAST > 1:
        tl.store(end - 2 * CHANNELS, second.to(kind), mask)
    if PAST > 2:
        tl.store(end - 3 * CHANNELS, third.to(kind), mask)


def _moved_by_heads(a: Any) -> float:
    short, long = row_lengths(a)
    tokens = sum(short) + sum(min(length, a.HEAD) + a.PAST for length in long)
    windows = len(short) + sum(short) + 2 * len(long)
    return float(2 * tokens * a.out[0].nbytes + windows * a.windows[0].nbytes + _of_filters(a))


def _of_filters(a: Any) -> int:
    return int(4 * a.CHANNELS * (a.PAST + 2))


@kernel(_moved_by_heads)
def convolve_heads(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    row_counts: tl.tensor,
    blocks: tl.tensor,
    windows: tl.tensor,
    x_stride: int,
    block_stride: int,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
    HEAD: tl.constexpr,
    SILU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (CHANNELS + TILE - 1) // TILE
    for item in range(tl.program_id(0), tl.load(row_counts + 1) * TILES, tl.num_programs(0)):
        first, stop = tl.load(starts + item // TILES), tl.load(starts + item // TILES + 1)
        channels = item % TILES * TILE + tl.arange(0, TILE)
        mask = channels < CHANNELS
        block = tl.load(blocks + first).to(tl.int64)
        head_stop = tl.minimum(stop, first + HEAD)
        if block > 0:
            ends = windows + PAST * CHANNELS + channels
            window, newest = ends + block * block_stride, taps + PAST * CHANNELS + channels
            third, tap3 = (
                _aged(window, CHANNELS, 3, PAST, mask),
                _aged(newest, CHANNELS, 3, PAST, mask),
            )
            second, tap2 = (
                _aged(window, CHANNELS, 2, PAST, mask),
                _aged(newest, CHANNELS, 2, PAST, mask),
            )
            last, tap1 = (
                _aged(window, CHANNELS, 1, PAST, mask),
                _aged(newest, CHANNELS, 1, PAST, mask),
            )
            tap0 = tl.load(newest, mask, 0.0)
            for token in range(first, head_stop):
                at = token.to(tl.int64)
                now = tl.load(x + at * x_stride + channels, mask, 0.0).to(tl.float32)
                sums = third * tap3 + second * tap2 + last * tap1 + now * tap0
                if bias is not None:
                    sums += tl.load(bias + channels, mask, 0.0)
                if SILU:
                    sums *= sigmoid(sums)
                tl.store(out + at * CHANNELS + channels, sums.to(out.dtype.element_ty), mask)
                third, second, last = second, last, now
                if stop == head_stop:
                    own = ends + tl.load(blocks + token).to(tl.int64) * block_stride
                    _keep(own, third, second, last, mask, CHANNELS, PAST)
            if stop > head_stop:
                end = x + stop.to(tl.int64) * x_stride + channels
                kept3, kept2 = (
                    _aged(end, x_stride, 3, PAST, mask),
                    _aged(end, x_stride, 2, PAST, mask),
                )
                _keep(
                    window, kept3, kept2, _aged(end, x_stride, 1, PAST, mask), mask, CHANNELS, PAST
                )
        else:
            for token in range(first, head_stop):
                zeros = tl.zeros([TILE], out.dtype.element_ty)
                tl.store(out + token.to(tl.int64) * CHANNELS + channels, zeros, mask)


@kernel(lambda a: 2 * sum(row_lengths(a)[1]) * a.out[0].nbytes + _of_filters(a))
def convolve_tails(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    row_counts: tl.tensor,
    x_stride: int,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
    HEAD: tl.constexpr,
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (CHANNELS + TILE - 1) // TILE
    turn, places = tl.program_id(0), tl.arange(0, TOKENS)[:, None]
    for row in range(tl.load(row_counts), tl.load(row_counts + 1)):
        first, stop = tl.load(starts + row) + HEAD, tl.load(starts + row + 1)
        items = (tl.maximum(stop - first, 0) + TOKENS - 1) // TOKENS * TILES
        for item in range(turn, items, tl.num_programs(0)):
            token = first + item // TILES * TOKENS
            channels = item % TILES * TILE + tl.arange(0, TILE)
            across = channels < CHANNELS
            mask = (places < stop - token) & (channels[None, :] < CHANNELS)
            oldest = x + (token.to(tl.int64) - PAST) * x_stride
            sums = tl.zeros([TOKENS, TILE], tl.float32)
            for tap in tl.static_range(PAST + 1):
                seen = tl.load(oldest + (places + tap) * x_stride + channels[None, :], mask, 0.0)
                weight = tl.load(taps + tap * CHANNELS + channels, across, 0.0)
                sums += seen.to(tl.float32) * weight[None, :]
            if bias is not None:
                sums += tl.load(bias + channels, across, 0.0)[None, :]
            if SILU:
                sums *= sigmoid(sums)
            own = out + token.to(tl.int64) * CHANNELS + places * CHANNELS + channels[None, :]
            tl.store(own, sums.to(out.dtype.element_ty), mask)
        turn = turn_after(turn, items)


def _convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, index: Any, silu: bool
) -> Tensor:
    (tokens, channels), past = x.shape, len(taps) - 1
    out, whole = x.new_empty(x.shape), triton.next_power_of_2(channels)
    tensors = x, taps, bias, out, index.query_starts, index.row_counts
    sizes = channels, past, max(past, index.short_limit), silu
    tile = min(whole, _CHANNELS_OF_A_TOKEN)
    convolve_heads[on_vector_cores(tokens * triton.cdiv(channels, tile))](
        *tensors, index.blocks, windows, x.stride(0), windows.stride(0), *sizes, tile
    )
    if index.longest_row > index.short_limit:
        tile = min(whole, _TILE[1])
        rows = _TILE[0] * _TILE[1] // tile
        grid = on_vector_cores(triton.cdiv(tokens, rows) * triton.cdiv(channels, tile))
        convolve_tails[grid](*tensors, x.stride(0), *sizes, rows, tile)
    return out


def _takes(x: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, *_: Any) -> bool:
    exact = x.dtype in FLOATS and windows.dtype in (x.dtype, torch.float32)
    laid_out = is_dense(x) and is_dense(windows) and taps.is_contiguous()
    return exact and laid_out and 1 < len(taps) <= _MOST_PAST + 1


KERNELS = [offer("vllm_cairn_mamba.ops:causal_conv1d", _convolve, _takes)]
