"""Truncating and drawing."""

import torch

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._native import Library


def kernels(library: Library) -> list[Kernel]:
    def truncate(logits: torch.Tensor, *per_row: torch.Tensor) -> None:
        library.launch("truncate", logits, logits.stride(0), *logits.shape, *per_row)

    def draw(logits: torch.Tensor, keys: torch.Tensor, random: torch.Tensor) -> torch.Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int64)
        library.launch("draw", logits, logits.stride(0), *logits.shape, keys, random, tokens)
        return tokens

    single = torch.float32
    return [
        Kernel(
            "truncate", "cpu", truncate, lambda *a: _takes(a, single, single, torch.int64, single)
        ),
        Kernel("draw", "cpu", draw, lambda *a: _takes(a, torch.int64, torch.bool)),
    ]


def _takes(arguments: tuple[torch.Tensor, ...], *dtypes: torch.dtype) -> bool:
    logits, *per_row = arguments
    return (
        logits.dtype is torch.float32
        and logits.stride(1) == 1
        and all(
            values.dtype is dtype and values.shape[0] == logits.shape[0] and values.is_contiguous()
            for values, dtype in zip(per_row, dtypes, strict=True)
        )
    )
