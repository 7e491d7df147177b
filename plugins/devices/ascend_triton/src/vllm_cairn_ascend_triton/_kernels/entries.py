"""Making the entries of a sparse cache: pooling, norms and rotation, and the write."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn.caches import PagedCache
from vllm_cairn_ascend_triton._kernels._entry_parts import (
    TILE,
    has_rows,
    holds_entries,
    inverse_rms,
    norm_of,
    normed,
    scaled,
    values_of,
)
from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

_WIDEST = 2048
_WIDEST_ENTRY = 512  # It is rotated whole, and a wider one overflows the buffer.
_STATES_AT_ONCE = 8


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


@inlined
def _entry_at(
    keys: tl.tensor, block_step: int, each: int, number: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return keys + (number // each).to(tl.int64) * block_step + number % each * WIDTH


@inlined
def _share_of(tokens: int) -> tuple[tl.tensor, tl.tensor]:
    """A run, since in turns every fourth token would fall to the same few programs."""
    each = tl.cdiv(tokens, tl.num_programs(0))
    return tl.program_id(0) * each, tl.minimum((tl.program_id(0) + 1) * each, tokens)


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
    return has_rows(x) and _turns(x.shape[2], positions, angles)


def _takes_finish(x: Tensor, finish: Any) -> bool:
    return x.is_contiguous() and takes_turn(x, finish.positions, finish.angles)


def _turns(width: int, positions: Tensor, angles: Tensor) -> bool:
    """The buffer is filled in lines of 32 bytes, at which the angles must start."""
    is_aligned = width % 16 == angles.shape[1] % 16 == 0 and width <= _WIDEST
    is_whole = positions.is_contiguous() and angles.is_contiguous()
    return is_aligned and is_whole and angles.dtype is torch.float32


def _completed(given: Any) -> int:
    """How many of a launch's tokens complete an entry."""
    if given.slots is None:
        return int(((seen := values_of(given.seen)) % given.RATE == 0).sum() - (seen == 0).sum())
    slots = values_of(given.slots)
    return int(((slots >= 0) & (slots % given.RATE == given.RATE - 1)).sum())


def _kept_bytes(given: Any) -> int:
    each = 2 * given.WIDTH * given.x.itemsize + 8 + 4 * given.SPAN
    return int(_completed(given) * each + 4 * given.tokens + 8 * given.WIDTH)


@kernel(moves=_kept_bytes)
def keep_entries(
    x: tl.tensor,
    token_step: int,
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
) -> None:
    channels = tl.arange(0, CHANNELS)[None, :]
    inside = channels < WIDTH
    first, stop = _share_of(tokens)
    for token in range(first, stop):
        slot = tl.load(slots + token)
        if (slot >= 0) & (slot % RATE == RATE - 1):
            entry = tl.load(x + token.to(tl.int64) * token_step + channels, inside, 0.0)
            if angles is not None:
                own = angles + tl.maximum(tl.load(positions + token) - (RATE - 1), 0) * SPAN
                entry = normed(entry.to(tl.float32), scale, bias, epsilon, WIDTH)
                entry = turned(entry, own, 1.0, WIDTH, SPAN)
            target = _entry_at(keys, block_step, each, slot // RATE, WIDTH)
            tl.store(target + channels, entry, inside)


def _destination(cache: PagedCache, tokens: int) -> tuple[Any, ...]:
    """A kernel's arguments from `keys` to `RATE`."""
    keys, each = cache.keys, cache.keys.shape[1]
    rate = cache.index.block_size // each
    return keys, keys.stride(0), each, cache.index.slots[:tokens], tokens, rate


def _finishing(finish: Any) -> tuple[Any, ...]:
    """A kernel's arguments from `scale` to `angles`."""
    if finish is None:
        return *norm_of(None), None, None
    return *norm_of(finish.norm), finish.positions, finish.angles


def _keep(x: Tensor, finish: Any, cache: PagedCache) -> None:
    span, width = finish.angles.shape[1] if finish else 0, x.shape[2]
    keep_entries[on_vector_cores(len(x))](
        *(x, x.stride(0), *_finishing(finish), *_destination(cache, len(x))),
        *(span, width, next_power_of_2(width)),
    )


def _takes_store(x: Tensor, cache: PagedCache) -> bool:
    return has_rows(x) and holds_entries(cache, x.shape[2]) and x.shape[2] <= TILE


def _takes_keep(x: Tensor, finish: Any, cache: PagedCache) -> bool:
    return has_rows(x) and _finishes_into(cache, x.shape[2], finish)


def _finishes_into(cache: PagedCache, width: int, finish: Any) -> bool:
    """Ranks that split a prompt exchange their entries before they store them."""
    is_own = not cache.index.view.split and holds_entries(cache, width)
    return is_own and width <= _WIDEST_ENTRY and _turns(width, finish.positions, finish.angles)


def _pooled_bytes(given: Any) -> int:
    row = given.WIDTH * given.states.itemsize
    each = (2 * given.RATE * (1 + given.OVERLAPS) + 1) * row + 4 * (given.SPAN + given.RATE) + 20
    by_token = 4 + row * (given.slots is None)
    completed = _completed(given)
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
    first, stop = _share_of(tokens)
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
                    target = _entry_at(keys, block_step, each, slot // RATE, WIDTH)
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
        *(index.rows, index.seen[:tokens], biases, *_finishing(finish), *destination),
        *(finish.angles.shape[1] if finish else 0, width, channels, int(overlaps)),
        math.gcd(rate, each, _STATES_AT_ONCE, TILE // 4 // channels),
    )


def _pool(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> None:
    _launch_pool(states, biases, overlaps, None, (out, 0, 0, None, len(out), len(biases)))


def _compress(
    states: PagedCache, biases: Tensor, overlaps: bool, finish: Any, cache: PagedCache
) -> None:
    _launch_pool(states, biases, overlaps, finish, _destination(cache, len(finish.positions)))


def _takes_states(states: PagedCache, biases: Tensor) -> bool:
    fits = holds_entries(states, 2 * biases.shape[1]) and biases.shape[1] <= _WIDEST
    return fits and biases.is_contiguous()


def _takes_pool(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> bool:
    return _takes_states(states, biases) and out.is_contiguous()


def _takes_compression(
    states: PagedCache, biases: Tensor, overlaps: bool, finish: Any, cache: PagedCache
) -> bool:
    width = biases.shape[1] // (1 + overlaps)
    return _takes_states(states, biases) and _finishes_into(cache, width, finish)


@kernel(moves=_kept_bytes)
def keep_index_keys(
    x: tl.tensor,
    token_step: int,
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
    ADJACENT: tl.constexpr,
) -> None:
    channels, ends, pairs = tl.arange(0, WIDTH), tl.arange(0, SPAN), tl.arange(0, SPAN // 2)
    scales, shifts = tl.load(scale + channels), tl.load(bias + channels)
    end_scales, end_shifts = tl.load(scale + ends), tl.load(bias + ends)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        slot = tl.load(slots + token)
        if slot >= 0:
            own = x + token.to(tl.int64) * token_step
            whole = tl.load(own + channels).to(tl.float32)
            mean = tl.sum(whole, 0) / WIDTH
            whole -= mean
            factor = 1 / tl.sqrt(tl.sum(whole * whole, 0) / WIDTH + epsilon)
            front = (tl.load(own + ends).to(tl.float32) - mean) * factor * end_scales + end_shifts
            if ADJACENT:
                real, imaginary = tl.split(tl.reshape(front, [SPAN // 2, 2]))
            else:
                real, imaginary = tl.split(tl.trans(tl.reshape(front, [2, SPAN // 2])))
            turn = angles + tl.load(positions + token) * SPAN
            cos = tl.load(turn + pairs).to(tl.float32)
            sin = tl.load(turn + SPAN // 2 + pairs).to(tl.float32)
            real, imaginary = real * cos - imaginary * sin, real * sin + imaginary * cos
            target = _entry_at(keys, block_step, each, slot, WIDTH)
            if ADJACENT:
                tl.store(target + ends, tl.reshape(tl.join(real, imaginary), [SPAN]))
            else:
                tl.store(target + pairs, real)
                tl.store(target + SPAN // 2 + pairs, imaginary)
            if WIDTH > SPAN:
                tl.store(target + channels, whole * factor * scales + shifts, channels >= SPAN)


def _keep_keys(
    x: Tensor, norm: Any, positions: Tensor, angles: Tensor, adjacent: bool, cache: PagedCache
) -> None:
    keep_index_keys[on_vector_cores(len(x))](
        *(x, x.stride(0), *norm_of(norm), positions, angles, *_destination(cache, len(x))),
        *(angles.shape[1], x.shape[2], adjacent),
    )


def _takes_keys(
    x: Tensor, norm: Any, positions: Tensor, angles: Tensor, adjacent: bool, cache: PagedCache
) -> bool:
    return (
        has_rows(x)
        and {x.shape[2], angles.shape[1]} <= {32, 64, 128, 256}
        and positions.is_contiguous()
        and angles.is_contiguous()
        and holds_entries(cache, x.shape[2])
        and cache.keys.shape[1] == cache.index.block_size
        and not cache.index.view.split
    )


_V4, _SPARSE = "vllm_cairn_deepseek_v4.ops", "vllm_cairn_sparse.entries"

KERNELS = [
    offer(f"{_V4}:turn_ends", turn_ends, takes_turn),
    offer(f"{_V4}:finish_heads", _finish, _takes_finish),
    offer(f"{_V4}:keep_entries", _keep, _takes_keep),
    offer(f"{_V4}:pool_states", _pool, _takes_pool),
    offer(f"{_V4}:compress_entries", _compress, _takes_compression),
    offer(f"{_SPARSE}:store_entries", lambda x, cache: _keep(x, None, cache), _takes_store),
    offer(f"{_SPARSE}:keep_index_keys", _keep_keys, _takes_keys),
]
