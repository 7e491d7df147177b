"""The two operators for the gated delta rule, from Huawei's documentation."""

from itertools import accumulate, pairwise
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._operators import operator, require

_SHARED = "Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, Tensor? g=None"


@attrs.frozen
class _Sequences:
    query: Tensor
    key: Tensor
    value: Tensor
    state: Tensor
    beta: Tensor
    scale: float
    actual_seq_lengths: Tensor
    g: Tensor | None = None
    gk: Tensor | None = None
    """A log decay for each key channel. The manual has supported it since 2026-03-31."""

    def __attrs_post_init__(self) -> None:
        # The manual allows an fp32 state on Ascend 950 alone.
        halves = self.query, self.key, self.value, self.state, self.beta
        require(all(x.dtype is torch.bfloat16 for x in halves), "all but g and gk must be bf16")
        decays = [x for x in (self.g, self.gk) if x is not None]
        require(all(x.dtype is torch.float32 for x in decays), "g and gk must be fp32")
        require(all(x.is_contiguous() for x in (*halves, *decays)), "all must be contiguous")
        tokens, heads, width = self.value.shape
        alike = self.query.shape == self.key.shape and len(self.key) == tokens
        require(alike and heads % self.key.shape[1] == 0, "query and key must be [T,Nk,Dk]")
        by_head = (x.shape == (tokens, heads) for x in (self.beta, self.g) if x is not None)
        require(all(by_head), "beta and g must be [T,Nv]")
        by_channel = self.gk is None or self.gk.shape == (tokens, heads, self.key.shape[2])
        require(by_channel, "gk must be [T,Nv,Dk]")
        fits = self.state.shape[1:] == (heads, width, self.key.shape[2])
        require(fits, "the state must be [blocks,Nv,Dv,Dk]")
        lengths = self.actual_seq_lengths
        require(lengths.dtype is torch.int32, "the lengths must be int32")
        require((lengths > 0).all() & (lengths.sum() == tokens), "the lengths must add up to T")

    def spans(self) -> list[range]:
        lengths = self.actual_seq_lengths
        ends = accumulate([] if lengths.is_meta else lengths.tolist(), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    def advance(self, state: Tensor, token: int, out: Tensor) -> Tensor:
        """S = a S diag(ak) (I - b k k') + b v k', and then out = S q scale."""
        repeats = self.value.shape[1] // self.key.shape[1]
        q, k = (
            x[token, :, :, None].float().repeat_interleave(repeats, 0)
            for x in (self.query, self.key)
        )
        if self.g is not None:
            state = state * self.g[token, :, None, None].exp()
        if self.gk is not None:
            state = state * self.gk[token, :, None].exp()
        b = self.beta[token, :, None, None].float()
        state = state - b * (state @ k) @ k.mT + b * self.value[token, :, :, None] * k.mT
        out[token] = (state @ q)[..., 0] * self.scale
        return state


@operator(
    "npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *,"
    f" {_SHARED}, Tensor? ssm_state_indices=None, Tensor? gk=None) -> Tensor"
)
def recurrent(*args: Any, ssm_state_indices: Tensor, **kwargs: Any) -> Tensor:
    call, slots = _Sequences(*args, **kwargs), ssm_state_indices
    require(max(call.state.shape[1:]) <= 256, "heads and widths must be at most 256")
    require(call.actual_seq_lengths.max() <= 8, "a sequence has at most 8 tokens")
    require(slots.dtype is torch.int32 and len(slots) == len(call.value), "indices must be [T]")
    require(((slots >= 0) & (slots < len(call.state))).all(), "a state's index is out of range")
    require(len(call.state) >= len(slots), "there must be at least as many states as tokens")
    out = torch.empty_like(call.value)
    for span in call.spans():
        state = call.state[slots[span.start]].float()
        for token in span:
            call.state[slots[token]] = state = call.advance(state, token, out)
    return out


@operator(
    "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *,"
    f" {_SHARED}, Tensor? initial_state=None) -> (Tensor, Tensor)"
)
def chunked(*args: Tensor, initial_state: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
    query, key, value = args
    call = _Sequences(query, key, value, initial_state, **kwargs)
    require(initial_state.shape[2:] == (128, 128), "both widths must be 128")
    require(initial_state.shape[1] <= 64, "there must be at most 64 heads")
    require(len(initial_state) == len(call.actual_seq_lengths), "one state for each sequence")
    out, final = torch.empty_like(value), torch.empty_like(initial_state)
    for sequence, span in enumerate(call.spans()):
        state = initial_state[sequence].float()
        for token in span:
            state = call.advance(state, token, out)
        final[sequence] = state
    return out, final
