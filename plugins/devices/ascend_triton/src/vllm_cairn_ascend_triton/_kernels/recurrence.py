"""The delta rule and Mamba2's scan: one launch for the short rows, and two more for any others."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn_ascend_triton._kernels._recurrent_chunks import prepare_chunks, scan_chunks
from vllm_cairn_ascend_triton._kernels._recurrent_parts import FLOATS, is_dense
from vllm_cairn_ascend_triton._kernels._recurrent_tokens import recur_tokens
from vllm_cairn_ascend_triton._launching import offer, on_cube_cores, on_vector_cores

_WIDEST = 256
_STATE_TILE = 8192
_CUBE_SIDE = 16


def _recur(
    vectors: tuple[Tensor, Tensor, Tensor],
    forget: Tensor,
    write: Tensor | None,
    forgetting: Any,
    write_scale: float,
    skip: Tensor | None,
    states: Tensor,
    index: Any,
) -> Tensor:
    query, key, value = vectors
    (tokens, heads, values), (_, groups, keys) = value.shape, key.shape
    out, by_channel = value.new_empty(value.shape), forget.shape[1] > heads
    key_tile, value_whole = (max(_CUBE_SIDE, next_power_of_2(n)) for n in (keys, values))
    value_tile = min(value_whole, _STATE_TILE // key_tile)
    least, most = map(float, forgetting.step_limits)
    rows = {"starts": index.query_starts, "row_counts": index.row_counts}
    common = {
        **{"query": query, "key": key, "value": value, **rows},
        **{"query_stride": query.stride(0), "key_stride": key.stride(0)},
        **{"value_stride": value.stride(0), "BY_CHANNEL": by_channel, "SHARING": heads // groups},
        **{"KEYS": keys, "VALUES": values, "KEY_TILE": key_tile},
    }
    gates = {
        **{"forget": forget, "write": write, "rate": forgetting.rate, "bias": forgetting.bias},
        **{
            "forget_stride": forget.stride(0),
            "write_stride": 0 if write is None else write.stride(0),
        },
        **{"skip": skip, "least": least, "most": most, "write_scale": float(write_scale)},
        "FLOOR": None if forgetting.floor is None else float(forgetting.floor),
    }
    results = {
        "states": states,
        "block_stride": states.stride(0),
        "out": out,
        "VALUE_TILE": value_tile,
    }

    group_tile = min(next_power_of_2(groups), _STATE_TILE // (key_tile * value_tile))
    strips = cdiv(values, value_tile)
    tiles = cdiv(groups, group_tile) * (heads // groups) * strips
    blocks = index.blocks[: len(index.query_starts) * index.short_limit]
    recur_tokens[on_vector_cores(tokens * tiles)](
        **common, **gates, **results, blocks=blocks, GROUPS=groups, GROUP_TILE=group_tile
    )
    if index.longest_row <= index.short_limit:
        return out

    # A state may exceed the range of fp16.
    kind = torch.bfloat16 if value.dtype is torch.bfloat16 else torch.float32
    chunk = (32 if by_channel else 64) // (1 if max(key_tile, value_whole) <= 128 else 2)

    def scratch(*width: int) -> Tensor:
        return value.new_empty(heads, tokens, *width, dtype=kind if width else torch.float32)

    # Each chunk has the place of its first token's, moved on by one for each row.
    places = tokens // chunk + min(tokens, len(index.query_starts))
    common |= {
        **{name: scratch(keys) if by_channel else scratch() for name in ("reading", "lasting")},
        "overlaps": scratch(chunk),
        "direct": None if write is None else scratch(values),
        "recalling": None if write is None else scratch(keys),
        "kept": value.new_empty(places, heads, keys, dtype=torch.float32),
        **{"blocks": index.blocks, "tokens": tokens, "HEADS": heads, "CHUNK": chunk},
    }
    prepare_chunks[on_cube_cores(tokens * heads)](
        **common, **gates, LEVELS=chunk.bit_length() - 1, VALUE_TILE=value_whole
    )
    scan_chunks[on_cube_cores(tokens * heads * strips)](**common, **results)
    return out


def _takes(key: Tensor, value: Tensor, forgetting: Any, states: Tensor, *others: Tensor) -> bool:
    exact = value.dtype in FLOATS and states.dtype in (value.dtype, torch.float32)
    dense = all(map(is_dense, (key, value, states, *others)))
    dense = dense and forgetting.rate.is_contiguous() and forgetting.bias.is_contiguous()
    return exact and dense and max(states.shape[2:]) <= _WIDEST


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    forget, write, forgetting, write_scale, _, states, index = others
    return _recur((query, key, value), forget, write, forgetting, write_scale, None, states, index)


def _takes_delta_rule(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> bool:
    forget, write, forgetting, _, _, states, _ = others
    return _takes(key, value, forgetting, states, query, forget, write)


def _scan(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    step, forgetting, skip, states, index = others
    return _recur((query, key, value), step, None, forgetting, 1.0, skip, states, index)


def _takes_scan(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> bool:
    step, forgetting, skip, states, _ = others
    return skip.is_contiguous() and _takes(key, value, forgetting, states, query, step)


KERNELS = [
    offer("vllm_cairn_mamba.ops:delta_rule", _delta_rule, _takes_delta_rule),
    offer("vllm_cairn_mamba.ops:selective_scan", _scan, _takes_scan),
]
