"""DeepSeek V4's residual streams, activation, rotation and compression."""

from typing import Any

import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels.sparse import entries, fits
from vllm_cairn_cpu._native import DTYPES, Field, Library, heads


def kernels(library: Library) -> list[Kernel]:
    def stream_weights(streams: Tensor, projected: Tensor, mixing: Any) -> Tensor:
        out = torch.empty(projected.shape, dtype=torch.float32)
        library.launch(
            "stream_weights",
            *(*_streams(streams), projected.float().contiguous(), mixing.scales, mixing.biases),
            *(out, out.shape[1], mixing.rounds, float(mixing.norm_epsilon), float(mixing.epsilon)),
        )
        return out

    def read_streams(streams: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty(len(streams), streams.shape[2], dtype=streams.dtype)
        library.launch("mix_streams", *_streams(streams), None, weights, weights.stride(0), out)
        return out

    def write_streams(streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty(streams.shape, dtype=streams.dtype)
        given = update.to(streams.dtype).contiguous(), weights, weights.stride(0)
        library.launch("mix_streams", *_streams(streams), *given, out)
        return out

    def limited_gate(x: Tensor, limit: float) -> Tensor:
        out = torch.empty(len(x), x.shape[1] // 2, dtype=x.dtype)
        sizes = DTYPES[x.dtype], *out.shape, float(limit)
        library.launch("limited_gate", x.contiguous(), out, *sizes)
        return out

    def turn_ends(x: Tensor, positions: Tensor, angles: Tensor, earlier: int, undo: bool) -> None:
        library.launch(
            "turn_ends",
            *(*heads(x[..., -angles.shape[1] :]), positions.long().contiguous(), angles),
            *(DTYPES[x.dtype], *x.shape[:2], *angles.shape, earlier, undo),
        )

    def pool_states(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> None:
        library.launch(
            "pool_states",
            *(*entries(states.keys, states.index), biases, out, DTYPES[out.dtype]),
            *(len(out), out.shape[2], len(biases), overlaps),
        )

    return [
        Kernel("stream_weights", "cpu", stream_weights, lambda x, *_: x.dtype in DTYPES),
        Kernel("read_streams", "cpu", read_streams, _takes_mix),
        Kernel("write_streams", "cpu", write_streams, lambda x, _, weights: _takes_mix(x, weights)),
        Kernel(
            "limited_gate", "cpu", limited_gate, lambda x, _: x.dtype in DTYPES and x.dim() == 2
        ),
        Kernel("turn_ends", "cpu", turn_ends, _takes_turn),
        Kernel("pool_states", "cpu", pool_states, _takes_states),
    ]


def _streams(streams: Tensor) -> tuple[Field, ...]:
    return streams.contiguous(), DTYPES[streams.dtype], *streams.shape


def _is_table(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_contiguous()


def _takes_mix(streams: Tensor, weights: Tensor) -> bool:
    return streams.dtype in DTYPES and weights.dtype is torch.float32 and weights.stride(1) == 1


def _takes_turn(x: Tensor, positions: Tensor, angles: Tensor, *_: object) -> bool:
    within = len(positions) == len(x) and angles.shape[1] <= x.shape[2]
    return x.dtype in DTYPES and x.stride(2) == 1 and _is_table(angles) and within


def _takes_states(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> bool:
    wide = out.shape[2] * (1 + overlaps)
    return (
        fits(states.keys, states.index)
        and (states.keys.shape[3], biases.shape[1]) == (2 * wide, wide)
        and _is_table(biases)
        and out.dtype is states.keys.dtype
        and out.is_contiguous()
    )
