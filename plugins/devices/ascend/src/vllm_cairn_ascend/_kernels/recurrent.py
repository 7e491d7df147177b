"""Gated DeltaNet. torch_npu has no operator for KDA, Mamba2 or their convolution on A2 and A3."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Kernel
from vllm_cairn.states import StateIndex

_WIDTH = 128
_MOST_HEADS = 64


def _recur(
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
    inputs = [x.contiguous() for x in (query, key, value, log_decay[..., 0], strength.bfloat16())]
    advance, out = partial(_single_tokens, states), value.new_empty(value.shape)
    if index.longest_row <= index.short_limit:
        index.token_by_token(advance, out, *inputs)
        return out

    def run(out: Tensor, *inputs: Tensor) -> None:
        short = index.short_rows(index.short_limit)
        if tokens := index.host_query_starts[short]:
            index.token_by_token(advance, out[:tokens], *(x[:tokens] for x in inputs))
        if tokens < len(out):
            out[tokens:] = _longer_rows(states, index, short, *(x[tokens:] for x in inputs))

    outside_graph(run, out, *inputs)
    return out


def _single_tokens(
    states: Tensor, sources: Tensor | None, blocks: Tensor, *inputs: Tensor
) -> Tensor:
    query, key, value, log_decay, strength = inputs
    # The operator could take a row's drafts at once, but no empty rows, which a graph would need.
    if sources is not None:
        states[blocks.long()] = states[sources.long()]
    live = blocks[:, None] > 0  # With no decay and no strength, padding keeps block 0 as it is.
    result: Tensor = torch_npu.npu_recurrent_gated_delta_rule(
        *(query, key, value, states),
        beta=strength * live,
        g=log_decay * live,
        scale=1.0,
        actual_seq_lengths=torch.ones_like(blocks),
        ssm_state_indices=blocks,
    )
    return result


def _longer_rows(states: Tensor, index: StateIndex, first: int, *inputs: Tensor) -> Tensor:
    query, key, value, log_decay, strength = inputs
    starts = index.query_starts[first : len(index.host_query_starts)]
    blocks = index.blocks[starts[:-1].long()].long()
    before = states[blocks]
    result: Tensor
    result, after = torch_npu.npu_chunk_gated_delta_rule(
        *(query, key, value),
        beta=strength,
        g=log_decay,
        scale=1.0,
        actual_seq_lengths=starts[1:] - starts[:-1],
        initial_state=before.clone(),  # Huawei calls it an output too.
    )
    states[blocks] = torch.where(blocks[:, None, None, None] > 0, after, before)
    return result


def _takes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    corrects: bool,
    skip: Tensor | None,
    states: Tensor,
    index: StateIndex,
) -> bool:
    return (
        (corrects and skip is None and log_decay.shape[2] == 1)
        and value.dtype is states.dtype is torch.bfloat16
        and states.shape[2:] == (_WIDTH, _WIDTH)
        and value.shape[1] <= _MOST_HEADS
        and states.is_contiguous()
    )


KERNELS = [Kernel("recur", "ascend", _recur, _takes)]
