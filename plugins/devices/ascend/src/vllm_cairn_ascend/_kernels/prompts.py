"""Attention over given keys, for all of a step's prompts in one launch."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch_npu
from torch import Tensor

from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import _fused_attention
from vllm_cairn_ascend._kernels._nz import HALVES

_WIDTHS = (64, 64), (128, 128), (192, 128), (256, 256)
_LARGEST_GROUP, _MOST_RUNS = 64, 4096

Runs = Sequence[tuple[int, int]]


def kernels(device: Device) -> list[Kernel]:
    attend = partial(_attend, _fused_attention.causal_mask(device))
    return [Kernel("vllm_cairn_paged.ops:attention_by_runs", "ascend", attend, _takes)]


def _attend(
    mask: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool, runs: Runs
) -> tuple[Tensor, Tensor]:
    queries, keys = (list(accumulate(each)) for each in zip(*runs, strict=True))
    out, lse = torch_npu.npu_fused_infer_attention_score(
        *(x.contiguous() for x in (query, key, value)),
        actual_seq_lengths=queries,
        actual_seq_lengths_kv=keys,
        input_layout="TND",
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        softmax_lse_flag=True,
        **(_fused_attention.visibility(mask) if causal else {}),
    )
    return out, lse[..., 0]


def _takes(query: Tensor, key: Tensor, value: Tensor, _: float, __: bool, runs: Runs) -> bool:
    fits = (key.shape[2], value.shape[2]) in _WIDTHS and query.dtype in HALVES
    return fits and query.shape[1] <= _LARGEST_GROUP * key.shape[1] and len(runs) <= _MOST_RUNS
