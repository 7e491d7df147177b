"""The portable definitions of recurrent layers.

Each reads and updates states as its `StateIndex` says. A padding row changes no state, and what it
returns is finite but means nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Literal

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn.ops import rms_norm
from vllm_cairn.states import read_blocks, write_blocks
from vllm_cairn_mamba import _chunks
from vllm_cairn_mamba.states import StateIndex

__all__ = [
    "Forgetting",
    "Gating",
    "causal_conv1d",
    "delta_rule",
    "gated_norm",
    "gates",
    "recur",
    "recur_rows",
    "recur_tokens",
    "selective_scan",
    "unit_scales",
]

Gating = Literal["silu", "sigmoid", "silu_first"]


@Operation
def causal_conv1d(
    x: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, index: StateIndex, silu: bool
) -> Tensor:
    """A causal convolution of each channel of `x`, which is [tokens, channels], or its `silu`.

    `taps` is fp32 [width, channels], for the oldest token first. `windows` has each block's latest
    width - 1 inputs.
    """

    def activate(sums: Tensor) -> Tensor:
        sums = sums if bias is None else sums + bias
        return functional.silu(sums) if silu else sums

    def single_tokens(sources: Tensor | None, targets: Tensor, x: Tensor) -> Tensor:
        earlier = read_blocks(windows, targets if sources is None else sources)
        seen = torch.cat([earlier, x[:, None].to(windows.dtype)], dim=1)
        live = targets[:, None, None] > 0
        write_blocks(windows, targets, torch.where(live, seen[:, 1:], earlier))
        return activate((seen * taps).sum(1))

    def one_row(block: int, x: Tensor) -> Tensor:
        seen = torch.cat([windows[block].to(x.dtype), x])
        if block:
            windows[block] = seen[len(x) :]
        sums = seen[: len(x)] * taps[0]
        for age in range(1, len(taps)):
            sums.addcmul_(seen[age : age + len(x)], taps[age])
        return activate(sums)

    def long_rows(first: int, out: Tensor, x: Tensor) -> None:
        for block, own in _rows_from(index, first):
            out[own] = one_row(block, x[own])

    return _by_rows(index, single_tokens, long_rows, x.new_empty(x.shape), x)


@attrs.frozen
class Forgetting:
    """How fast a state fades. `rate` and `bias` are fp32, with a value for each decay.

    With z = input + bias, the log of a decay is `-rate * step`, where the step is softplus(z) held
    within `step_limits`. With a `floor`, it is `floor * sigmoid(rate * z)` instead.
    """

    rate: Tensor
    bias: Tensor
    floor: float | None = None
    step_limits: tuple[float, float] = (0.0, torch.inf)


@Operation
def gates(
    forget: Tensor, forgetting: Forgetting, write: Tensor | None, write_scale: float
) -> tuple[Tensor, Tensor]:
    """The fp32 log decays and strengths for `recur`, from [tokens, decays] and [tokens, heads].

    A strength is `write_scale * sigmoid(write)`. Without `write` it is the step, as in Mamba2.
    """
    z = forget.float() + forgetting.bias
    step = functional.softplus(z).clamp(*forgetting.step_limits)
    strength = step if write is None else write_scale * write.float().sigmoid()
    if forgetting.floor is None:
        return -forgetting.rate * step, strength
    return forgetting.floor * (forgetting.rate * z).sigmoid(), strength


def unit_scales(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """With these scales, an RMS norm gives a query the length 1 / sqrt(width), and a key 1."""
    scale = torch.full((width,), width**-0.5, dtype=torch.float32, device=device)
    return scale.square(), scale


@Composite
def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    forget: Tensor,
    write: Tensor,
    forgetting: Forgetting,
    write_scale: float,
    scales: tuple[Tensor, Tensor],
    states: Tensor,
    index: StateIndex,
) -> Tensor:
    """`recur` that corrects, after its `gates` and after norms by the `unit_scales`."""
    epsilon = 1e-6 / key.shape[2]
    query, key = rms_norm(query, scales[0], epsilon), rms_norm(key, scales[1], epsilon)
    log_decay, strength = gates(forget, forgetting, write, write_scale)
    log_decay = log_decay.unflatten(1, (value.shape[1], -1))
    return recur(query, key, value, log_decay, strength, True, None, states, index)


@Composite
def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    forgetting: Forgetting,
    skip: Tensor,
    states: Tensor,
    index: StateIndex,
) -> Tensor:
    """`recur` that does not correct, after the `gates` of a `step` for each head."""
    log_decay, strength = gates(step, forgetting, None, 1.0)
    return recur(query, key, value, log_decay[..., None], strength, False, skip, states, index)


@Composite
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
    """A linear recurrence over [tokens, heads, width]. Runs of heads share a query and a key.

    A head's state S is [value width, key width]. Each token does, in fp32:

        S = S * exp(log_decay)      one decay for each head, or for each key channel of it
        u = strength * (value - S key if it corrects, else value)
        S = S + u key^T
        result = S query + skip * value
    """
    short = partial(recur_tokens, corrects, skip, states)
    long = partial(recur_rows, corrects, skip, states, index)
    inputs = query, key, value, log_decay, strength
    return _by_rows(index, short, long, value.new_empty(value.shape), *inputs)


@Operation
def recur_tokens(
    corrects: bool,
    skip: Tensor | None,
    states: Tensor,
    sources: Tensor | None,
    targets: Tensor,
    *inputs: Tensor,
) -> Tensor:
    """`recur` for one token of each row, as `StateIndex.token_by_token` asks for it.

    The `inputs` are the first five arguments of `recur`.
    """
    query, key, value, log_decay, strength = *_widened(*inputs[:3]), *inputs[3:]
    earlier = read_blocks(states, targets if sources is None else sources)
    state = earlier * log_decay.exp()[:, :, None]
    recalled = (state * key[:, :, None]).sum(-1) if corrects else 0
    state += (strength[..., None] * (value - recalled))[..., None] * key[:, :, None]
    live = targets[:, None, None, None] > 0
    write_blocks(states, targets, torch.where(live, state.to(states.dtype), earlier))
    return _with_skip((state * query[:, :, None]).sum(-1), skip, value)


@Operation
def recur_rows(
    corrects: bool,
    skip: Tensor | None,
    states: Tensor,
    index: StateIndex,
    first: int,
    out: Tensor,
    *inputs: Tensor,
) -> None:
    """`recur` for the rows from `first` on, which have no drafts. It runs outside graphs.

    `out` and the `inputs` have only their tokens.
    """
    for block, own in _rows_from(index, first):
        row = [x[own] for x in inputs]
        result, state = _chunks.scan(
            states[block].float(), *_widened(*row[:3]), *row[3:], corrects=corrects
        )
        if block:
            states[block] = state
        out[own] = _with_skip(result, skip, row[2])


def _widened(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    sharing = value.shape[1] // key.shape[1]
    shared = (x[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for x in (query, key))
    return tuple(x.float() for x in (*shared, value))


def _with_skip(result: Tensor, skip: Tensor | None, value: Tensor) -> Tensor:
    return result if skip is None else result + skip[:, None] * value


def _rows_from(index: StateIndex, first: int) -> Iterator[tuple[int, slice]]:
    """The block of each row from `first` on, and its tokens among those of these rows."""
    starts = index.host_query_starts[first:]
    for block, (start, stop) in zip(index.host_blocks[first:], pairwise(starts), strict=True):
        yield block, slice(start - starts[0], stop - starts[0])


def _by_rows(
    index: StateIndex,
    single_tokens: Callable[..., Tensor],
    long_rows: Callable[..., None],
    out: Tensor,
    *inputs: Tensor,
) -> Tensor:
    """Short rows go token by token, with no need of the host, and the longer ones after them."""
    if index.longest_row <= index.short_limit:
        index.token_by_token(single_tokens, out, *inputs)
        return out

    def run(out: Tensor, *inputs: Tensor) -> None:
        short = index.short_rows(index.short_limit)
        if tokens := index.host_query_starts[short]:
            index.token_by_token(single_tokens, out[:tokens], *(x[:tokens] for x in inputs))
        if tokens < len(out):
            long_rows(short, out[tokens:], *(x[tokens:] for x in inputs))

    outside_graph(run, out, *inputs)
    return out


@Operation
def gated_norm(x: Tensor, gate: Tensor, scale: Tensor, epsilon: float, gating: Gating) -> Tensor:
    """The RMS norm of [tokens, heads, width], times an activation of `gate`.

    "silu_first" gates before the norm. `scale` is fp32 [heads or 1, width].
    """
    opening = gate.float().sigmoid() if gating == "sigmoid" else functional.silu(gate.float())
    gated = x * opening
    measured = gated if gating == "silu_first" else x.float()
    inverse = torch.rsqrt(measured.square().mean(-1, keepdim=True) + epsilon)
    return (gated * inverse * scale).to(x.dtype)
