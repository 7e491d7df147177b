"""Recurrent layers."""

from typing import Any

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.states import StateIndex
from vllm_cairn_cpu._kernels._panels import by_rows
from vllm_cairn_cpu._native import DTYPES, Library, heads

_STRIP = 16
_GATINGS = {"silu": 0, "sigmoid": 1, "silu_first": 2}


def kernels(library: Library) -> list[Kernel]:
    def convolve(
        x: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, index: StateIndex
    ) -> Tensor:
        x, out = by_rows(x), torch.empty(x.shape, dtype=x.dtype)
        library.launch(
            "convolve",
            *(x, x.stride(0), taps.contiguous()),
            bias,
            *(windows, windows.stride(0)),
            *(
                out,
                DTYPES[x.dtype],
                index.blocks,
                index.query_starts,
                len(x),
                x.shape[1],
                len(taps),
            ),
        )
        return out

    def gates(
        forget: Tensor, forgetting: Any, write: Tensor | None, write_scale: float
    ) -> tuple[Tensor, Tensor]:
        forget, write = by_rows(forget), None if write is None else by_rows(write)
        log_decay = torch.empty(forget.shape, dtype=torch.float32)
        strength = torch.empty((forget if write is None else write).shape, dtype=torch.float32)
        library.launch(
            "gates",
            *(forget, forget.stride(0), write, 0 if write is None else write.stride(0)),
            *(DTYPES[forget.dtype], forgetting.rate.contiguous(), forgetting.bias.contiguous()),
            *(log_decay, strength, *forget.shape, strength.shape[1]),
            *map(float, (forgetting.floor or 0, *forgetting.step_limits, write_scale)),
        )
        return log_decay, strength

    def recur(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        strength: Tensor,
        corrects: bool,
        skip: Tensor | None,
        states: Tensor,
        index: StateIndex,
    ) -> Tensor:
        out = torch.empty(value.shape, dtype=value.dtype)
        library.launch(
            "recur",
            *(field for x in (query, key, value, out) for field in heads(by_rows(x))),
            *(DTYPES[value.dtype], log_decay.contiguous(), strength.contiguous(), skip),
            *(states, DTYPES[states.dtype], states.stride(0), index.blocks, index.query_starts),
            *(*value.shape[:2], value.shape[1] // key.shape[1], key.shape[2], value.shape[2]),
            *(log_decay.shape[2], corrects),
        )
        return out

    def gated_norm(x: Tensor, gate: Tensor, scale: Tensor, epsilon: float, gating: str) -> Tensor:
        out = torch.empty(x.shape, dtype=x.dtype)
        library.launch(
            "gated_norm",
            *(*heads(by_rows(x)), *heads(by_rows(gate)), *heads(out), DTYPES[x.dtype]),
            *(scale.contiguous(), scale.shape[1] if len(scale) > 1 else 0),
            *(*x.shape, _GATINGS[gating], float(epsilon)),
        )
        return out

    return [
        Kernel("convolve", "cpu", convolve, _takes_convolution),
        Kernel("gates", "cpu", gates, _takes_gates),
        Kernel("recur", "cpu", recur, _takes_recurrence),
        Kernel("gated_norm", "cpu", gated_norm, lambda x, gate, *_: _alike(x, gate)),
    ]


def _alike(first: Tensor, *others: Tensor) -> bool:
    return first.dtype in DTYPES and all(other.dtype is first.dtype for other in others)


def _takes_convolution(x: Tensor, taps: Tensor, bias: object, windows: Tensor, _: object) -> bool:
    return _alike(x, windows) and x.shape[1] % _STRIP == 0


def _takes_gates(forget: Tensor, forgetting: Any, write: Tensor | None, _: float) -> bool:
    if write is None:
        return _alike(forget) and forgetting.floor is None
    return _alike(forget, write) and forgetting.floor != 0


def _takes_recurrence(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> bool:
    states = rest[-2]
    whole_strips = key.shape[2] % _STRIP == value.shape[2] % _STRIP == 0
    return _alike(query, key, value) and states.dtype in (torch.float32, key.dtype) and whole_strips
