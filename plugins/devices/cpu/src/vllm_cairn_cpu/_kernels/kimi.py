"""Kimi K3's activation, and its attention over residual sums."""

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._native import DTYPES, Library


def kernels(library: Library) -> list[Kernel]:
    def situ(x: Tensor, control_limit: float, value_limit: float | None) -> Tensor:
        width = x.shape[-1] // 2
        out = torch.empty((*x.shape[:-1], width), dtype=x.dtype)
        library.launch(
            "situ",
            *(x.contiguous(), out, DTYPES[x.dtype], out.numel() // width, width),
            *(float(control_limit), float(value_limit or 0)),
        )
        return out

    def mix_residuals(
        bank: Tensor, running: Tensor, update: Tensor | None, probe: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty(running.shape, dtype=running.dtype)
        total = running if update is None else torch.empty_like(out)
        library.launch(
            "mix_residuals",
            *(bank, running, update, probe.contiguous(), total, out),
            *(DTYPES[out.dtype], *bank.shape, float(epsilon)),
        )
        return out, total

    return [
        Kernel("situ", "cpu", situ, lambda x, *_: x.dtype in DTYPES and x.shape[-1] % 2 == 0),
        Kernel("mix_residuals", "cpu", mix_residuals, _takes_mix),
    ]


def _takes_mix(bank: Tensor, running: Tensor, update: Tensor | None, *_: object) -> bool:
    given = [x for x in (bank, running, update) if x is not None]
    return bank.dtype in DTYPES and all(x.dtype is bank.dtype and x.is_contiguous() for x in given)
