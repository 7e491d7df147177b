"""Writing the entries of a sparse cache, normed and rotated on their way."""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from vllm_cairn.caches import PagedCache
from vllm_cairn_ascend_triton._kernels._entry_parts import (
    TILE,
    has_rows,
    holds_entries,
    norm_of,
    normed,
    values_of,
)
from vllm_cairn_ascend_triton._kernels.turning import can_turn, turned
from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

_WIDEST_ENTRY = 512  # It is rotated whole, and a wider one overflows the buffer.


@inlined
def entry_at(
    keys: tl.tensor, block_step: int, each: int, number: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return keys + (number // each).to(tl.int64) * block_step + number % each * WIDTH


@inlined
def share_of(tokens: int) -> tuple[tl.tensor, tl.tensor]:
    """A run, since in turns every fourth token would fall to the same few programs."""
    each = tl.cdiv(tokens, tl.num_programs(0))
    return tl.program_id(0) * each, tl.minimum((tl.program_id(0) + 1) * each, tokens)


def completed_by(given: Any) -> int:
    """How many of a launch's tokens complete an entry."""
    if given.slots is None:
        return int(((seen := values_of(given.seen)) % given.RATE == 0).sum() - (seen == 0).sum())
    slots = values_of(given.slots)
    return int(((slots >= 0) & (slots % given.RATE == given.RATE - 1)).sum())


def _kept_bytes(given: Any) -> int:
    each = 2 * given.WIDTH * given.x.itemsize + 8 + 4 * given.SPAN
    return int(completed_by(given) * each + 4 * given.tokens + 8 * given.WIDTH)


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
    first, stop = share_of(tokens)
    for token in range(first, stop):
        slot = tl.load(slots + token)
        if (slot >= 0) & (slot % RATE == RATE - 1):
            entry = tl.load(x + token.to(tl.int64) * token_step + channels, inside, 0.0)
            if angles is not None:
                own = angles + tl.maximum(tl.load(positions + token) - (RATE - 1), 0) * SPAN
                entry = normed(entry.to(tl.float32), scale, bias, epsilon, WIDTH)
                entry = turned(entry, own, 1.0, WIDTH, SPAN)
            target = entry_at(keys, block_step, each, slot // RATE, WIDTH)
            tl.store(target + channels, entry, inside)


def destination_in(cache: PagedCache, tokens: int) -> tuple[Any, ...]:
    """A kernel's arguments from `keys` to `RATE`."""
    keys, each = cache.keys, cache.keys.shape[1]
    rate = cache.index.block_size // each
    return keys, keys.stride(0), each, cache.index.slots[:tokens], tokens, rate


def finishing(finish: Any) -> tuple[Any, ...]:
    """A kernel's arguments from `scale` to `angles`."""
    if finish is None:
        return *norm_of(None), None, None
    return *norm_of(finish.norm), finish.positions, finish.angles


def _keep(x: Tensor, finish: Any, cache: PagedCache) -> None:
    span, width = finish.angles.shape[1] if finish else 0, x.shape[2]
    keep_entries[on_vector_cores(len(x))](
        *(x, x.stride(0), *finishing(finish), *destination_in(cache, len(x))),
        *(span, width, next_power_of_2(width)),
    )


def _takes_store(x: Tensor, cache: PagedCache) -> bool:
    return has_rows(x) and holds_entries(cache, x.shape[2]) and x.shape[2] <= TILE


def _takes_keep(x: Tensor, finish: Any, cache: PagedCache) -> bool:
    return has_rows(x) and finishes_into(cache, x.shape[2], finish)


def finishes_into(cache: PagedCache, width: int, finish: Any) -> bool:
    """Ranks that split a prompt exchange their entries before they store them."""
    is_own = not cache.index.view.split and holds_entries(cache, width)
    return is_own and width <= _WIDEST_ENTRY and can_turn(width, finish.positions, finish.angles)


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
            target = entry_at(keys, block_step, each, slot, WIDTH)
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
        *(x, x.stride(0), *norm_of(norm), positions, angles, *destination_in(cache, len(x))),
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


_SPARSE = "vllm_cairn_sparse.entries"

KERNELS = [
    offer("vllm_cairn_deepseek_v4.ops:keep_entries", _keep, _takes_keep),
    offer(f"{_SPARSE}:store_entries", lambda x, cache: _keep(x, None, cache), _takes_store),
    offer(f"{_SPARSE}:keep_index_keys", _keep_keys, _takes_keys),
]
