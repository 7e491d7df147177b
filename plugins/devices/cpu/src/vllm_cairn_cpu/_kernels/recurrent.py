"""Recurrent layers."""

from typing import Any

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels._panels import by_rows
from vllm_cairn_cpu._native import DTYPES, Library, heads, query_rows
from vllm_cairn_cpu._signature import Signature

_STRIP = 16
_GATINGS = {"silu": 0, "sigmoid": 1, "silu_first": 2}

_INDEX = {"token_blocks": "i32[room]", "query_starts": "i32[edges]"}
_CONVOLVE = Signature(
    lambda n: n.tokens <= n.room and n.channels % _STRIP == 0 and n.past == n.taps - 1,
    x="T[tokens* channels]/",
    taps="f32[taps channels]/",
    bias="f32?[channels]",
    windows="T[blocks past* channels]/past channels",
    **_INDEX,
)
_GATES = Signature(
    forget="T[tokens* decays]/",
    rate="f32[decays]/",
    bias="f32[decays]/",
    write="T?[tokens* heads]/",
)
_RECUR = Signature(
    lambda n: (
        n.tokens <= n.room
        and n.key_width % _STRIP == n.value_width % _STRIP == n.heads % n.key_heads == 0
        and n.decays in (1, n.key_width)
        and n.S in (n.T, torch.float32)
    ),
    query="T[tokens* key_heads key_width]/",
    key="T[tokens* key_heads key_width]/",
    value="T[tokens* heads value_width]/",
    log_decay="f32[tokens* heads decays]/",
    strength="f32[tokens* heads]/",
    skip="f32?[heads]",
    states="S[blocks heads value_width key_width]/heads value_width key_width",
    **_INDEX,
)
_GATED_NORM = Signature(
    x="T[tokens* heads width]/",
    gate="T[tokens* heads width]/",
    scale="f32[scales width]/",
    where=lambda n: n.scales in (1, n.heads),
)


def kernels(library: Library) -> list[Kernel]:
    def convolve(
        x: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, index: Any, silu: bool
    ) -> Tensor:
        x, out = by_rows(x), torch.empty(x.shape, dtype=x.dtype)
        library.launch(
            "convolve",
            *(x, x.stride(0), taps.contiguous(), bias, windows, windows.stride(0)),
            *(out, DTYPES[x.dtype], index.blocks, windows.shape[0]),
            *(*query_rows(index.query_starts, x.shape[0]), x.shape[1], taps.shape[0], int(silu)),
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
        index: Any,
    ) -> Tensor:
        out = torch.empty(value.shape, dtype=value.dtype)
        library.launch(
            "recur",
            *(field for x in (query, key, value, out) for field in heads(by_rows(x))),
            *(DTYPES[value.dtype], log_decay.contiguous(), strength.contiguous(), skip),
            *(states, DTYPES[states.dtype], states.stride(0), index.blocks, states.shape[0]),
            *query_rows(index.query_starts, value.shape[0]),
            *(value.shape[1], value.shape[1] // key.shape[1], key.shape[2], value.shape[2]),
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
        Kernel("vllm_cairn_mamba.ops:causal_conv1d", "cpu", convolve, _takes_convolution),
        Kernel("vllm_cairn_mamba.ops:gates", "cpu", gates, _takes_gates),
        Kernel("vllm_cairn_mamba.ops:recur", "cpu", recur, _takes_recurrence),
        Kernel("vllm_cairn_mamba.ops:gated_norm", "cpu", gated_norm, _takes_norm),
    ]


def _takes_convolution(*given: Any) -> bool:
    *tensors, index, _ = given
    return _CONVOLVE.fits(*tensors, index.blocks, index.query_starts)


def _takes_gates(forget: Tensor, forgetting: Any, write: Tensor | None, _: float) -> bool:
    served = forgetting.floor is None if write is None else forgetting.floor != 0
    return served and _GATES.fits(forget, forgetting.rate, forgetting.bias, write)


def _takes_recurrence(*given: Any) -> bool:
    *inputs, _, skip, states, index = given
    return _RECUR.fits(*inputs, skip, states, index.blocks, index.query_starts)


def _takes_norm(x: Tensor, gate: Tensor, scale: Tensor, epsilon: float, gating: str) -> bool:
    return gating in _GATINGS and _GATED_NORM.fits(x, gate, scale)
