"""DeepSeek V4's residual streams: weighing, reading and writing them."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn.ops import Weight
from vllm_cairn_ascend_triton._kernels._entry_parts import TILE, has_rows, norm_of, normed
from vllm_cairn_ascend_triton._launching import (
    inlined,
    kernel,
    offer,
    on_cube_cores,
    on_vector_cores,
)

_TOKENS, _DEPTH = 32, 256
_MOST_PARTS = 16  # Of the projection's depth, so that one token keeps the cores busy too.


@kernel(multiplies=lambda given: 2 * given.streams.numel() * given.WEIGHTS)
def project_streams(
    streams: tl.tensor,
    matrix: tl.tensor,
    sums: tl.tensor,
    tokens: int,
    SIZE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    PARTS: tl.constexpr,
    SHARE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`sums` is [parts, weights + 1, tokens]. The last of each part is its sum of squares."""
    rows, outputs, steps = tl.arange(0, TOKENS), tl.arange(0, OUTPUTS), tl.arange(0, DEPTH)
    for item in range(tl.program_id(0), tl.cdiv(tokens, TOKENS) * PARTS, tl.num_programs(0)):
        first, part = item // PARTS * TOKENS, item % PARTS
        own, live = streams + first.to(tl.int64) * SIZE, rows < tokens - first
        total, squares = tl.zeros([OUTPUTS, TOKENS], tl.float32), tl.zeros([TOKENS], tl.float32)
        for start in range(part * SHARE, tl.minimum((part + 1) * SHARE, SIZE), DEPTH):
            inside = (steps < SIZE - start)[None, :]
            x = tl.load(
                own + start + rows[:, None] * SIZE + steps[None, :], live[:, None] & inside, 0.0
            ).to(tl.float32)
            factors = matrix + start + outputs[:, None] * SIZE + steps[None, :]
            total += tl.dot(
                tl.load(factors, (outputs < WEIGHTS)[:, None] & inside, 0.0), tl.trans(x)
            )
            squares += tl.sum(x * x, 1)
        target = sums + part * (WEIGHTS + 1) * tokens + first
        kept = (outputs < WEIGHTS)[:, None] & live[None, :]
        tl.store(target + outputs[:, None] * tokens + rows[None, :], total, kept)
        tl.store(target + WEIGHTS * tokens + rows, squares, live)


@inlined
def _summed(
    sums: tl.tensor,
    tokens: int,
    left: tl.tensor,
    COUNT: tl.constexpr,
    WEIGHTS: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """[COUNT, TOKENS] of the projection. With tokens innermost, Sinkhorn's sums are vector adds."""
    parts = tl.arange(0, PARTS)[:, None, None] * ((WEIGHTS + 1) * tokens)
    outputs, rows = tl.arange(0, COUNT)[None, :, None], tl.arange(0, TOKENS)[None, None, :]
    return tl.sum(tl.load(sums + parts + outputs * tokens + rows, rows < left, 0.0), 0)


@kernel()
def weigh_streams(
    sums: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    tokens: int,
    rounds: int,
    norm_epsilon: float,
    epsilon: float,
    SIZE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    PARTS: tl.constexpr,
    STREAMS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    rows = tl.arange(0, TOKENS)[:, None]
    for first in range(tl.program_id(0) * TOKENS, tokens, tl.num_programs(0) * TOKENS):
        own, left = sums + first, tokens - first
        squares = _summed(own + WEIGHTS * tokens, tokens, left, 1, WEIGHTS, PARTS, TOKENS)
        factor = 1 / tl.sqrt(squares / SIZE + norm_epsilon)
        for kind in tl.static_range(3 if WEIGHTS > STREAMS else 1):  # Read, write, and carry.
            places = kind * STREAMS + tl.arange(0, STREAMS * STREAMS if kind == 2 else STREAMS)
            start = own + kind * STREAMS * tokens
            raw = _summed(start, tokens, left, places.shape[0], WEIGHTS, PARTS, TOKENS) * factor
            raw = raw * tl.load(scales + places)[:, None] + tl.load(biases + places)[:, None]
            if kind == 0:
                weights = 1 / (1 + tl.exp(-raw)) + epsilon
            elif kind == 1:
                weights = 2 / (1 + tl.exp(-raw))
            else:
                carry = tl.reshape(raw, [STREAMS, STREAMS, TOKENS])
                carry = tl.exp(carry - tl.max(carry, 1)[:, None, :])
                carry = carry / tl.sum(carry, 1)[:, None, :] + epsilon
                carry /= tl.sum(carry, 0)[None, :, :] + epsilon
                for _ in range(1, rounds):
                    carry /= tl.sum(carry, 1)[:, None, :] + epsilon
                    carry /= tl.sum(carry, 0)[None, :, :] + epsilon
                weights = tl.reshape(carry, [STREAMS * STREAMS, TOKENS])
            target = out + (first + rows) * WEIGHTS + places[None, :]
            tl.store(target, tl.trans(weights), rows < left)


def _weigh(streams: Tensor, projection: Weight, mixing: Any) -> Tensor:
    tokens, size, weights = len(streams), projection.columns, projection.rows
    parts = min(_MOST_PARTS, next_power_of_2(cdiv(size, _DEPTH)))
    sums = streams.new_empty(parts, weights + 1, tokens, dtype=torch.float32)
    tiles, out = cdiv(tokens, _TOKENS), sums.new_empty(tokens, weights)
    project_streams[on_cube_cores(tiles * parts)](
        *(streams, projection.data, sums, tokens, size, weights, parts),
        *(cdiv(size, parts * _DEPTH) * _DEPTH, max(16, next_power_of_2(weights)), _TOKENS, _DEPTH),
    )
    weigh_streams[on_vector_cores(tiles)](
        *(sums, mixing.scales, mixing.biases, out, tokens, mixing.rounds),
        *(mixing.norm_epsilon, mixing.epsilon, size, weights, parts, streams.shape[1], _TOKENS),
    )
    return out


def _takes_weighing(streams: Tensor, projection: Weight, mixing: Any) -> bool:
    is_plain = (projection.format, projection.dtype) == ("plain", torch.float32)
    return is_plain and projection.data.is_contiguous() and mixing.rounds and _takes(streams)


@kernel()
def read_streams(
    streams: tl.tensor,
    weights: tl.tensor,
    weights_step: int,
    scale: tl.tensor,
    bias: tl.tensor,
    epsilon: float,
    out: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    rows, channels = tl.arange(0, TOKENS), tl.arange(0, CHANNELS)[None, :]
    for first in range(tl.program_id(0) * TOKENS, tokens, tl.num_programs(0) * TOKENS):
        live, start = rows < tokens - first, first.to(tl.int64) * WIDTH
        inside = live[:, None] & (channels < WIDTH)
        total = tl.zeros([TOKENS, CHANNELS], tl.float32)
        for stream in range(STREAMS):
            own = streams + start * STREAMS + stream * WIDTH
            x = tl.load(own + rows[:, None] * (STREAMS * WIDTH) + channels, inside, 0.0)
            share = tl.load(weights + stream + (first + rows) * weights_step, live, 0.0)
            total += x.to(tl.float32) * share[:, None]
        total = normed(total, scale, bias, epsilon, WIDTH)
        tl.store(out + start + rows[:, None] * WIDTH + channels, total, inside)


def _read(streams: Tensor, weights: Tensor, norm: Any = None) -> Tensor:
    tokens, count, width = streams.shape
    out, channels = streams.new_empty(tokens, width), next_power_of_2(width)
    rows = max(1, TILE // 2 // channels)
    read_streams[on_vector_cores(cdiv(tokens, rows))](
        *(streams, weights, weights.stride(0), *norm_of(norm), out, tokens),
        *(count, width, rows, channels),
    )
    return out


def _takes_reading(streams: Tensor, weights: Tensor, norm: Any = None) -> bool:
    return _takes(streams) and has_rows(weights) and streams.shape[2] <= TILE


@kernel()
def write_streams(
    streams: tl.tensor,
    update: tl.tensor,
    update_step: int,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    rows, targets = tl.arange(0, TOKENS)[:, None, None], tl.arange(0, STREAMS)[None, :, None]
    channels, pieces = tl.arange(0, CHANNELS)[None, None, :], tl.cdiv(WIDTH, CHANNELS)
    for item in range(tl.program_id(0), tl.cdiv(tokens, TOKENS) * pieces, tl.num_programs(0)):
        first, start = item // pieces * TOKENS, item % pieces * CHANNELS
        live, token = rows < tokens - first, first.to(tl.int64)
        inside, offset = live & (channels < WIDTH - start), token * (STREAMS * WIDTH) + start
        shares, within = (first + rows) * (STREAMS * (2 + STREAMS)), rows * (STREAMS * WIDTH)
        x = tl.load(update + token * update_step + start + rows * update_step + channels, inside)
        total = tl.load(weights + STREAMS + shares + targets, live) * x.to(tl.float32)
        for stream in range(STREAMS):
            old = tl.load(streams + offset + stream * WIDTH + within + channels, inside)
            carry = tl.load(weights + (2 + stream) * STREAMS + shares + targets, live)
            total += carry * old.to(tl.float32)
        tl.store(out + offset + within + targets * WIDTH + channels, total, inside)


def _write(streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
    (tokens, count, width), out = streams.shape, torch.empty_like(streams)
    channels = min(next_power_of_2(width), TILE // count)
    rows = TILE // count // channels
    write_streams[on_vector_cores(cdiv(tokens, rows) * cdiv(width, channels))](
        streams, update, update.stride(0), weights, out, tokens, count, width, rows, channels
    )
    return out


def _takes_writing(streams: Tensor, update: Tensor, weights: Tensor) -> bool:
    return _takes(streams) and has_rows(update) and weights.is_contiguous()


def _takes(streams: Tensor) -> bool:
    return streams.shape[1] in (2, 4) and streams.is_contiguous() and has_rows(streams)


_OPS = "vllm_cairn_deepseek_v4.ops"

KERNELS = [
    offer(f"{_OPS}:weigh_streams", _weigh, _takes_weighing),
    offer(f"{_OPS}:read_streams", _read, _takes_reading),
    offer(f"{_OPS}:enter_streams", _read, _takes_reading),
    offer(f"{_OPS}:write_streams", _write, _takes_writing),
]
