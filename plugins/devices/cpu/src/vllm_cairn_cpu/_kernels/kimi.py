"""Kimi K3's activation, and its attention over residual sums."""

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._native import DTYPES, Library
from vllm_cairn_cpu._signature import Signature

_SITU = Signature(x="T[... width]/", where=lambda n: n.width % 2 == 0)
_MIX = Signature(
    bank="T[entries* tokens* width]",
    running="T[tokens* width]",
    update="T?[tokens* width]",
    probe="f32[width]/",
)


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
        Kernel("vllm_cairn_kimi_k3.ops:situ", "cpu", situ, lambda x, *_: _SITU.fits(x)),
        Kernel(
            "vllm_cairn_kimi_k3.ops:mix_residuals",
            "cpu",
            mix_residuals,
            lambda *given: _MIX.fits(*given[:4]),
        ),
    ]
