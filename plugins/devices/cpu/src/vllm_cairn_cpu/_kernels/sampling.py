"""Truncating and drawing."""

import torch

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Cutoffs
from vllm_cairn_cpu._native import Library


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

    return [Kernel("truncate", "cpu", truncate, _takes), Kernel("draw", "cpu", draw, _takes)]


def _takes(logits: torch.Tensor, _: object) -> bool:
    return logits.dtype is torch.float32 and logits.stride(1) == 1
