"""The recurrence of short rows, token by token, with its norms and gates.

A tile of a state is read once, and written after each token, as any draft may be the last.
"""

from typing import Any

import triton.language as tl

from vllm_cairn_ascend_triton._kernels._recurrent_parts import (
    inverse_length,
    log_decay_of,
    row_lengths,
    sigmoid,
    step_of,
)
from vllm_cairn_ascend_triton._launching import kernel


def _moved(a: Any) -> float:
    lengths = row_lengths(a)[0]
    live = a.blocks[: sum(lengths)] > 0
    states = int(live.sum() + live[a.starts[: len(lengths)].long()].sum())
    by_token = a.query, a.key, a.value, a.forget, a.write, a.out
    token = sum(x[0].nbytes for x in by_token if x is not None)
    return float(states * a.states[0].nbytes + sum(lengths) * token + 3 * a.rate.nbytes)


@kernel(_moved)
def recur_tokens(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    forget: tl.tensor,
    write: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    row_counts: tl.tensor,
    blocks: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    forget_stride: int,
    write_stride: int,
    block_stride: int,
    least: float,
    most: float,
    write_scale: float,
    FLOOR: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    GROUPS: tl.constexpr,
    SHARING: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
) -> None:
    """A group of heads shares a key. A tile has one head of each of several groups."""
    STRIPS: tl.constexpr = (VALUES + VALUE_TILE - 1) // VALUE_TILE
    TILES: tl.constexpr = (GROUPS + GROUP_TILE - 1) // GROUP_TILE * SHARING * STRIPS
    keys = tl.arange(0, KEY_TILE)
    for item in range(tl.program_id(0), tl.load(row_counts) * TILES, tl.num_programs(0)):
        first, stop = tl.load(starts + item // TILES), tl.load(starts + item // TILES + 1)
        groups = item % TILES // (SHARING * STRIPS) * GROUP_TILE + tl.arange(0, GROUP_TILE)
        heads = groups * SHARING + item // STRIPS % SHARING
        values = item % STRIPS * VALUE_TILE + tl.arange(0, VALUE_TILE)
        real = groups < GROUPS
        in_key = groups[:, None] * KEYS + keys[None, :]
        key_mask = (groups[:, None] < GROUPS) & (keys[None, :] < KEYS)
        in_value = heads[:, None] * VALUES + values[None, :]
        value_mask = (groups[:, None] < GROUPS) & (values[None, :] < VALUES)
        block = tl.load(blocks + first).to(tl.int64)
        if block > 0:
            in_state = in_value[:, :, None] * KEYS + keys[None, None, :]
            state_mask = value_mask[:, :, None] & (keys[None, None, :] < KEYS)
            state = tl.load(states + block * block_stride + in_state, state_mask, 0.0).to(
                tl.float32
            )
            if BY_CHANNEL:
                decays, decay_mask = heads[:, None] * KEYS + keys[None, :], key_mask
            else:
                decays, decay_mask = heads, real
            rates = tl.load(rate + decays, decay_mask, 0.0)
            biases = tl.load(bias + decays, decay_mask, 0.0)
            for token in range(first, stop):
                at = token.to(tl.int64)
                q = tl.load(query + at * query_stride + in_key, key_mask, 0.0).to(tl.float32)
                k = tl.load(key + at * key_stride + in_key, key_mask, 0.0).to(tl.float32)
                v = tl.load(value + at * value_stride + in_value, value_mask, 0.0).to(tl.float32)
                z = tl.load(forget + at * forget_stride + decays, decay_mask, 0.0).to(tl.float32)
                decay = tl.exp(log_decay_of(z + biases, rates, least, most, FLOOR))
                if BY_CHANNEL:
                    state *= decay[:, None, :]
                else:
                    state *= decay[:, None, None]
                if write is None:
                    update = v * step_of(z + biases, least, most)[:, None]
                else:
                    q *= (inverse_length(q) * KEYS**-0.5)[:, None]
                    k *= inverse_length(k)[:, None]
                    opening = tl.load(write + at * write_stride + heads, real, 0.0).to(tl.float32)
                    news = v - tl.sum(state * k[:, None, :], 2)
                    update = news * (write_scale * sigmoid(opening))[:, None]
                state += update[:, :, None] * k[:, None, :]
                result = tl.sum(state * q[:, None, :], 2)
                if skip is not None:
                    result += v * tl.load(skip + heads, real, 0.0)[:, None]
                own = out + at * (GROUPS * SHARING * VALUES) + in_value
                tl.store(own, result.to(out.dtype.element_ty), value_mask)
                # A draft goes on from the rounded state, as it would in a step of its own.
                stored = state.to(states.dtype.element_ty)
                target = tl.load(blocks + token).to(tl.int64)
                tl.store(states + target * block_stride + in_state, stored, state_mask)
                state = stored.to(tl.float32)
        else:
            for token in range(first, stop):
                unused = out + token.to(tl.int64) * (GROUPS * SHARING * VALUES) + in_value
                tl.store(unused, tl.zeros(in_value.shape, out.dtype.element_ty), value_mask)
