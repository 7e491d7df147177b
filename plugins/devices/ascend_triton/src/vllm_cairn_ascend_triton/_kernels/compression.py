"""DeepSeek V4's compressor, which pools the states of several tokens into one entry."""

import math
from typing import Any

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from vllm_cairn.caches import PagedCache
from vllm_cairn_ascend_triton._kernels._entry_parts import (
    TILE,
    holds_entries,
    normed,
)
from vllm_cairn_ascend_triton._kernels.entries import (
    completed_by,
    destination_in,
    entry_at,
    finishes_into,
    finishing,
    share_of,
)
from vllm_cairn_ascend_triton._kernels.turning import WIDEST, turned
from vllm_cairn_ascend_triton._launching import kernel, offer, on_vector_cores

_STATES_AT_ONCE = 8


def _pooled_bytes(given: Any) -> int:
    row = given.WIDTH * given.states.itemsize
    each = (2 * given.RATE * (1 + given.OVERLAPS) + 1) * row + 4 * (given.SPAN + given.RATE) + 20
    by_token = 4 + row * (given.slots is None)
    completed = completed_by(given)
    return int(completed * each + given.tokens * by_token + bool(completed) * given.biases.nbytes)


@kernel(moves=_pooled_bytes)
def pool_states(
    states: tl.tensor,
    state_step: int,
    states_each: int,
    table: tl.tensor,
    columns: int,
    rows: tl.tensor,
    seen: tl.tensor,
    biases: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    epsilon: float,
    positions: tl.tensor,
    angles: tl.tensor,
    keys: tl.tensor,
    block_step: int,
    each: int,
    slots: tl.tensor,
    tokens: int,
    RATE: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    """Without `slots`, `keys` has a row for each token. `STATES` never straddle a block or run."""
    WIDE: tl.constexpr = WIDTH * (1 + OVERLAPS)
    channels, some = tl.arange(0, CHANNELS)[None, :], tl.arange(0, STATES)[:, None]
    inside = channels < WIDTH
    first, stop = share_of(tokens)
    for token in range(first, stop):
        end = tl.load(seen + token)
        if (end > 0) & (end % RATE == 0):
            blocks = table + tl.load(rows + token).to(tl.int64) * columns
            best = tl.full([CHANNELS], -1e30, tl.float32)
            total, entry = tl.zeros([CHANNELS], tl.float32), tl.zeros([CHANNELS], tl.float32)
            for number in range(tl.maximum(end - RATE * (1 + OVERLAPS), 0), end, STATES):
                half = OVERLAPS * WIDTH * (1 - (end - 1 - number) // RATE)
                own = states + tl.load(blocks + number // states_each).to(tl.int64) * state_step
                own += number % states_each * (2 * WIDE) + half
                values = tl.load(own + some * (2 * WIDE) + channels, inside, 0.0).to(tl.float32)
                scores = tl.load(own + WIDE + some * (2 * WIDE) + channels, inside, 0.0)
                shifts = biases + number % RATE * WIDE + half
                scores = scores.to(tl.float32) + tl.load(shifts + some * WIDE + channels, inside, 0)
                peak = tl.maximum(best, tl.max(scores, 0))
                shares, fading = tl.exp(scores - peak[None, :]), tl.exp(best - peak)
                total = total * fading + tl.sum(shares, 0)
                entry, best = entry * fading + tl.sum(shares * values, 0), peak
            mean = (entry / total)[None, :]
            if slots is None:
                tl.store(keys + token.to(tl.int64) * WIDTH + channels, mean, inside)
            else:
                turn = angles + tl.maximum(tl.load(positions + token) - (RATE - 1), 0) * SPAN
                mean = turned(normed(mean, scale, bias, epsilon, WIDTH), turn, 1.0, WIDTH, SPAN)
                slot = tl.load(slots + token)
                if slot >= 0:
                    target = entry_at(keys, block_step, each, slot // RATE, WIDTH)
                    tl.store(target + channels, mean, inside)
        elif slots is None:
            nothing = tl.zeros([1, CHANNELS], tl.float32)
            tl.store(keys + token.to(tl.int64) * WIDTH + channels, nothing, inside)


def _launch_pool(
    states: Any, biases: Tensor, overlaps: bool, finish: Any, destination: tuple[Any, ...]
) -> None:
    (*_, tokens, rate), index, each = destination, states.index, states.keys.shape[1]
    width = biases.shape[1] // (1 + overlaps)
    channels = next_power_of_2(width)
    pool_states[on_vector_cores(tokens)](
        *(states.keys, states.keys.stride(0), each, index.blocks, index.blocks.stride(0)),
        *(index.rows, index.seen[:tokens], biases, *finishing(finish), *destination),
        *(finish.angles.shape[1] if finish else 0, width, channels, int(overlaps)),
        math.gcd(rate, each, _STATES_AT_ONCE, TILE // 4 // channels),
    )


def _pool(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> None:
    _launch_pool(states, biases, overlaps, None, (out, 0, 0, None, len(out), len(biases)))


def _compress(
    states: PagedCache, biases: Tensor, overlaps: bool, finish: Any, cache: PagedCache
) -> None:
    _launch_pool(states, biases, overlaps, finish, destination_in(cache, len(finish.positions)))


def _takes_states(states: PagedCache, biases: Tensor) -> bool:
    fits = holds_entries(states, 2 * biases.shape[1]) and biases.shape[1] <= WIDEST
    return fits and biases.is_contiguous()


def _takes_pool(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> bool:
    return _takes_states(states, biases) and out.is_contiguous()


def _takes_compression(
    states: PagedCache, biases: Tensor, overlaps: bool, finish: Any, cache: PagedCache
) -> bool:
    width = biases.shape[1] // (1 + overlaps)
    return _takes_states(states, biases) and finishes_into(cache, width, finish)


_V4 = "vllm_cairn_deepseek_v4.ops"

KERNELS = [
    offer(f"{_V4}:pool_states", _pool, _takes_pool),
    offer(f"{_V4}:compress_entries", _compress, _takes_compression),
]
