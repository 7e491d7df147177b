"""The delta rule. Its operators read and write states in bf16 alone on A2 and A3."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.states import read_blocks, write_blocks
from vllm_cairn_ascend._kernels import _objections

_WIDTH = 128
_MOST_HEADS, _MOST_HEADS_IN_CHUNKS = 256, 64


def _single_tokens(
    _: bool, __: None, states: Tensor, sources: Tensor | None, blocks: Tensor, *inputs: Tensor
) -> Tensor:
    query, key, value, log_decay, strength = inputs
    live = blocks[:, None] > 0  # With no decay and no strength, padding keeps block 0 as it is.
    decays = log_decay * live[..., None]
    advance = partial(
        torch_npu.npu_recurrent_gated_delta_rule,
        *(x.contiguous() for x in (query, key, value)),
        beta=strength.bfloat16() * live,
        **({"g": decays[..., 0]} if decays.shape[2] == 1 else {"gk": decays}),
        scale=1.0,
        actual_seq_lengths=torch.ones_like(blocks),
    )
    result: Tensor
    # It works in place only on contiguous states, of which there is one for each token at least.
    if sources is None and states.is_contiguous() and len(states) >= len(blocks):
        result = advance(states, ssm_state_indices=blocks)
        return result
    # It could take a row's drafts at once, but no empty rows, which a graph would need.
    own = read_blocks(states, blocks if sources is None else sources)
    result = advance(
        own, ssm_state_indices=torch.arange(len(own), dtype=torch.int32, device=own.device)
    )
    write_blocks(states, blocks, own)
    return result


def _long_rows(
    _: bool, __: None, states: Tensor, index: Any, first: int, out: Tensor, *inputs: Tensor
) -> None:
    query, key, value, log_decay, strength = (x.contiguous() for x in inputs)
    starts = index.query_starts[first : len(index.host_query_starts)]
    blocks = index.blocks[starts[:-1].long()]
    before = read_blocks(states, blocks)

    def scan(query: Tensor) -> tuple[Tensor, Tensor]:
        both: tuple[Tensor, Tensor] = torch_npu.npu_chunk_gated_delta_rule(
            *(query, key, value),
            beta=strength.bfloat16(),
            g=log_decay[..., 0],
            scale=1.0,
            actual_seq_lengths=starts[1:] - starts[:-1],
            initial_state=before.to(torch.bfloat16, copy=True),  # Huawei calls it an output too.
        )
        return both

    out[:], after = scan(query)
    if states.dtype is torch.float32:
        ahead = scan(torch.cat([key[1:], key[:1]]))[0]
        edges = [each - index.host_query_starts[first] for each in index.host_query_starts[first:]]
        columns = ahead, key, value, log_decay, strength
        after = torch.stack(
            [
                _state_in_fp32(state, *(x[start:stop] for x in columns))
                for state, (start, stop) in zip(before, pairwise(edges), strict=True)
            ]
        )
    write_blocks(states, blocks, torch.where(blocks[:, None, None, None] > 0, after, before))


def _state_in_fp32(
    before: Tensor, ahead: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
) -> Tensor:
    """The state after one row, as the sum of its decayed updates, which bf16 never rounds.

    `ahead` has what the state after each token gives for the next token's key.
    """
    keys = key.float().repeat_interleave(value.shape[1] // key.shape[1], 1)
    opening = (before * keys[0, :, None]).sum(-1)
    recalled = torch.cat([opening[None], ahead[:-1].float()]) * log_decay.exp()
    # Summed from the end, so that the latest tokens, which matter most, are the most exact.
    log_lasting = log_decay.flip(0).cumsum(0).flip(0)
    updates = (value - recalled) * (strength[..., None] * (log_lasting - log_decay).exp())
    return before * log_lasting[0, :, None].exp() + updates.permute(1, 2, 0) @ keys.transpose(0, 1)


def _takes_tokens(corrects: bool, skip: Tensor | None, states: Tensor, *_: Tensor) -> bool:
    heads, *widths = states.shape[1:]
    return corrects and skip is None and widths == [_WIDTH] * 2 and heads <= _MOST_HEADS


def _takes_rows(corrects: bool, skip: Tensor | None, states: Tensor, *others: Tensor) -> bool:
    one_decay = others[-2].shape[2] == 1
    fits = states.shape[1] <= _MOST_HEADS_IN_CHUNKS
    return one_decay and fits and _takes_tokens(corrects, skip, states)


def _to_tokens(_: bool, __: None, states: Tensor, *others: Tensor) -> str | None:
    if objection := _objections.to_dtype(others[-3].dtype, torch.bfloat16):
        return objection
    if states.dtype is torch.bfloat16:
        return None
    return (
        f"the recurrent state is {str(states.dtype).removeprefix('torch.')}, and the kernel needs "
        "--mamba-ssm-cache-dtype bfloat16, which is less precise"
    )


def _to_rows(_: bool, __: None, states: Tensor, *others: Tensor) -> str | None:
    if states.dtype is torch.float32:
        return _objections.to_dtype(others[-3].dtype, torch.bfloat16)
    return _to_tokens(_, __, states, *others)


KERNELS = [
    Kernel(
        "vllm_cairn_mamba.ops:recur_tokens", "ascend", _single_tokens, _takes_tokens, _to_tokens
    ),
    Kernel("vllm_cairn_mamba.ops:recur_rows", "ascend", _long_rows, _takes_rows, _to_rows),
]
