"""Top-k and top-p."""

import numpy as np
import torch
import torch_npu

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Cutoffs

_LARGEST_K = 1024


def _truncate(logits: torch.Tensor, cutoffs: Cutoffs) -> None:
    upload = cutoffs.upload
    if (cutoffs.temperature != 1).any():
        logits /= upload(cutoffs.temperature)[:, None]
    if cutoffs.min_p.any():
        floor = logits.amax(dim=-1, keepdim=True) + upload(cutoffs.min_p).log()[:, None]
        logits.masked_fill_(logits < floor, -torch.inf)

    with_k, with_p = cutoffs.top_k > 0, cutoffs.top_p < 1
    k = upload(cutoffs.top_k.clip(min=1).astype(np.int32)) if with_k.any() else None
    # The operator has no k that means "all", so top-k for only some rows is a call of its own.
    if k is not None and not with_k.all():
        _cut(logits, torch_npu.npu_top_k_top_p(logits, None, k), upload(with_k))
        k = None
    p = upload(cutoffs.top_p) if with_p.any() else None
    if k is not None or p is not None:
        rows = with_p if k is None else with_k
        _cut(logits, torch_npu.npu_top_k_top_p(logits, p, k), upload(rows))


def _cut(logits: torch.Tensor, filtered: torch.Tensor, rows: torch.Tensor) -> None:
    """Cut `rows` at the lowest logit that the operator kept: it may have dropped a tie of it."""
    floor = filtered.masked_fill(filtered == -torch.inf, torch.inf).amin(dim=-1, keepdim=True)
    logits.masked_fill_((logits < floor) & rows[:, None], -torch.inf)


KERNELS = [Kernel("top_k_top_p", "ascend", _truncate, lambda _, c: c.top_k.max() <= _LARGEST_K)]
