"""Truncating and drawing."""

import torch

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Cutoffs
from vllm_cairn_cpu._native import Library
from vllm_cairn_cpu._signature import Signature

_LOGITS = Signature(
    logits="f32[rows* vocabulary]/vocabulary",
    keys="any?[keyed* pair]/",
    where=lambda n: not hasattr(n, "pair") or (n.pair == 2 and n.keyed in (1, n.rows)),
)
_CHECKS = Signature(
    logits="f32[rows* vocabulary]/vocabulary", tokens="i64[rows*]", highest="f32[rows*]"
)


def kernels(library: Library) -> list[Kernel]:
    def truncate(logits: torch.Tensor, cutoffs: Cutoffs) -> None:
        per_row = cutoffs.temperature, cutoffs.min_p, cutoffs.top_k, cutoffs.top_p
        dtypes = torch.float32, torch.float32, torch.int64, torch.float32
        columns = [
            torch.from_numpy(values).to(dtype).expand(len(logits)).contiguous()
            for values, dtype in zip(per_row, dtypes, strict=True)
        ]
        library.launch("truncate", logits, logits.stride(0), *logits.shape, *columns)

    def draw(logits: torch.Tensor, keys: torch.Tensor | None) -> torch.Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int64)
        if keys is not None:
            keys = keys.long().expand(len(logits), 2).contiguous()
        library.launch("draw", logits, logits.stride(0), *logits.shape, keys, tokens)
        return tokens

    def highest_logits(logits: torch.Tensor) -> torch.Tensor:
        highest = torch.empty(logits.shape[0], dtype=torch.float32)
        library.launch("highest_logits", logits, logits.stride(0), *logits.shape, highest)
        return highest

    def draw_checks(logits: torch.Tensor, *by_row: torch.Tensor) -> torch.Tensor:
        checks = torch.empty(2, logits.shape[0], dtype=torch.float32)
        library.launch("draw_checks", logits, logits.stride(0), *logits.shape, *by_row, checks)
        return checks

    return [
        Kernel("highest_logits", "cpu", highest_logits, lambda logits: _LOGITS.fits(logits, None)),
        Kernel("draw_checks", "cpu", draw_checks, _CHECKS.fits),
        Kernel("top_k_top_p", "cpu", truncate, _takes_cutoffs),
        Kernel("gumbel_sample", "cpu", draw, _LOGITS.fits),
    ]


def _takes_cutoffs(logits: torch.Tensor, cutoffs: Cutoffs) -> bool:
    if not _LOGITS.fits(logits, None):
        return False
    rows, vocabulary = logits.shape
    # Where rows overlap, one thread could raise a logit above the peak that another has found.
    apart = rows < 2 or logits.stride(0) >= vocabulary
    per_row = cutoffs.temperature, cutoffs.min_p, cutoffs.top_k, cutoffs.top_p
    return apart and all(values.shape in ((1,), (rows,)) for values in per_row)
