"""Kimi K3's activation, and its attention over residual sums."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn_ascend_triton._kernels._recurrent_parts import FLOATS, sigmoid
from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

_TILE, _WIDEST = 4096, 8192


@inlined
def _levelled(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """LIMIT * tanh(x / LIMIT). Near 0 the exponential's form would cancel."""
    y = x * (1 / LIMIT)
    series = x * (1 - y * y * (1 / 3 - y * y * (2 / 15)))
    return tl.where(tl.abs(y) < 0.1, series, LIMIT - 2 * LIMIT / (1 + tl.exp(2 * y)))


def _moved(a: Any) -> float:
    live = a.rows if a.expert_counts is None else min(a.rows, float(a.expert_counts.sum()))
    return float(3 * live * a.WIDTH * a.x.itemsize + 4 * a.WORDS)


@kernel(_moved)
def situ(
    x: tl.tensor,
    expert_counts: tl.tensor,
    out: tl.tensor,
    rows: int,
    CONTROL_LIMIT: tl.constexpr,
    VALUE_LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    WORDS: tl.constexpr,
    WORD_TILE: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    if expert_counts is not None:
        words = tl.arange(0, WORD_TILE)  # Each int64 is read as two int32, of which one is zero.
        counts = tl.load(expert_counts + words, words < WORDS, 0)
        rows = tl.sum(counts.to(tl.float32), 0).to(tl.int32)
    places = tl.arange(0, ROWS)[:, None]
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * TILES, tl.num_programs(0)):
        row, columns = item // TILES * ROWS, item % TILES * TILE + tl.arange(0, TILE)[None, :]
        mask = (places < rows - row) & (columns < WIDTH)
        controls = x + row.to(tl.int64) * (2 * WIDTH) + places * (2 * WIDTH) + columns
        control = tl.load(controls, mask, 0.0).to(tl.float32)
        value = tl.load(controls + WIDTH, mask, 0.0).to(tl.float32)
        if VALUE_LIMIT > 0:
            value = _levelled(value, VALUE_LIMIT)
        result = _levelled(control, CONTROL_LIMIT) * sigmoid(control) * value
        own = out + row.to(tl.int64) * WIDTH + places * WIDTH + columns
        tl.store(own, result.to(out.dtype.element_ty), mask)


@inlined
def _inverse_rms(x: tl.tensor, epsilon: float, WIDTH: tl.constexpr) -> tl.tensor:
    return 1 / tl.sqrt(tl.sum(x * x, 1) / WIDTH + epsilon)


@kernel()
def mix_residuals(
    bank: tl.tensor,
    running: tl.tensor,
    update: tl.tensor,
    probe: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    entries: int,
    tokens: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A running softmax, so that each sum is read once."""
    kind = out.dtype.element_ty
    places, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    probes = tl.load(probe + columns, columns < WIDTH, 0.0)
    for token in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        first, tile = token.to(tl.int64) * WIDTH, places * WIDTH + columns
        mask = (places < tokens - token) & (columns < WIDTH)
        mixed = tl.load(running + first + tile, mask, 0.0).to(tl.float32)
        if update is not None:
            rounded = (mixed + tl.load(update + first + tile, mask, 0.0).to(tl.float32)).to(kind)
            tl.store(total + first + tile, rounded, mask)
            mixed = rounded.to(tl.float32)
        best = tl.sum(mixed * probes, 1) * _inverse_rms(mixed, epsilon, WIDTH)
        weights = tl.full([ROWS], 1.0, tl.float32)
        for entry in range(entries):
            banked = bank + entry.to(tl.int64) * tokens * WIDTH + first
            x = tl.load(banked + tile, mask, 0.0).to(tl.float32)
            score = tl.sum(x * probes, 1) * _inverse_rms(x, epsilon, WIDTH)
            higher = tl.maximum(best, score)
            earlier, share = tl.exp(best - higher), tl.exp(score - higher)
            mixed = mixed * earlier[:, None] + x * share[:, None]
            weights, best = weights * earlier + share, higher
        mixed *= (1 / weights)[:, None]
        if scale is not None:
            mixed *= _inverse_rms(mixed, epsilon, WIDTH)[:, None]
            mixed *= tl.load(scale + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(out + first + tile, mixed.to(kind), mask)


def _situ(
    x: Tensor, control_limit: float, value_limit: float | None, counts: Tensor | None = None
) -> Tensor:
    width = x.shape[-1] // 2
    out, tile = x.new_empty(*x.shape[:-1], width), min(max(16, next_power_of_2(width)), 1024)
    rows, at_once = out.numel() // width, _TILE // tile
    words, length = (None, 1) if counts is None else (counts.view(torch.int32), 2 * len(counts))
    situ[on_vector_cores(cdiv(rows, at_once) * cdiv(width, tile))](
        *(x, words, out, rows, float(control_limit), float(value_limit or 0)),
        *(width, at_once, tile, length, next_power_of_2(length)),
    )
    return out


def _mix(
    bank: Tensor,
    running: Tensor,
    update: Tensor | None,
    probe: Tensor,
    epsilon: float,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (tokens, width), out = running.shape, torch.empty_like(running)
    total, tile = None if update is None else torch.empty_like(out), max(16, next_power_of_2(width))
    rows = max(1, _TILE // tile)
    # An empty tensor may have no address.
    mix_residuals[on_vector_cores(cdiv(tokens, rows))](
        *(bank if len(bank) else running, running, update, probe, scale, out, total),
        *(len(bank), tokens, float(epsilon), width, rows, tile),
        multibuffer=False,  # Whole rows leave no room for it.
    )
    return out, running if total is None else total


def _takes_mix(bank: Tensor, running: Tensor, *others: object) -> bool:
    tensors = (x for x in (bank, running, *others) if isinstance(x, Tensor))
    return running.shape[1] <= _WIDEST and all(map(_is_plain, tensors))


def _is_plain(x: Tensor, *_: object) -> bool:
    return x.dtype in FLOATS and x.is_contiguous()


KERNELS = [
    offer("vllm_cairn_kimi_k3.ops:situ", _situ, _is_plain),
    offer("vllm_cairn_kimi_k3.ops:grouped_situ", _situ, _is_plain),
    offer("vllm_cairn_kimi_k3.ops:mix_residuals", _mix, _takes_mix),
    offer("vllm_cairn_kimi_k3.ops:mix_and_norm", _mix, _takes_mix),
]
