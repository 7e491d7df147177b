"""Norms, rotary embedding and gated activations."""

import torch

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._native import DTYPES, Library
from vllm_cairn_cpu._signature import Signature

_NORM = Signature(
    x="T[... width]/width",
    residual="T?[... width]",
    scale="S?[width]",
    where=lambda n: n.dimensions in (2, 3),
)
_ROTATE = Signature(
    x="T[tokens* heads width]/width",
    positions="i64[tokens*]",
    angles="T[places span]",
    where=lambda n: n.span <= n.width and n.span % 2 == 0,
)
_GELU = Signature(x="T[... width]")
_GATE = Signature(x="T[... width]", where=lambda n: n.width % 2 == 0)


def kernels(library: Library) -> list[Kernel]:
    def norm(
        x: torch.Tensor, residual: torch.Tensor | None, scale: torch.Tensor | None, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        out = torch.empty(x.shape, dtype=x.dtype)
        total = None if residual is None else torch.empty(x.shape, dtype=x.dtype)
        heads, head_stride = (x.shape[1], x.stride(1)) if x.dim() == 3 else (1, 0)
        library.launch(
            "norm",
            *(x, x.stride(0), head_stride, residual, total, out, DTYPES[x.dtype]),
            *(scale, 0 if scale is None else DTYPES[scale.dtype]),
            *(x.shape[0], heads, x.shape[-1], float(epsilon)),
        )
        return out, total

    def rms_norm(x: torch.Tensor, scale: torch.Tensor | None, epsilon: float) -> torch.Tensor:
        return norm(x, None, scale, epsilon)[0]

    def rotate(
        x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor, adjacent: bool
    ) -> torch.Tensor:
        out = torch.empty(x.shape, dtype=x.dtype)
        library.launch(
            "rotate",
            *(x, x.stride(0), x.stride(1), positions, angles, out, DTYPES[x.dtype]),
            *(*x.shape, *angles.shape, adjacent),
        )
        return out

    def gelu(x: torch.Tensor) -> torch.Tensor:
        out, width = torch.empty(x.shape, dtype=x.dtype), x.shape[-1]
        library.launch("gelu", x, out, DTYPES[x.dtype], x.numel() // width, width)
        return out

    def gate(x: torch.Tensor, activation: str) -> torch.Tensor:
        width = x.shape[-1] // 2
        out = torch.empty((*x.shape[:-1], width), dtype=x.dtype)
        is_gelu = activation == "gelu_tanh"
        library.launch("gate", x, out, DTYPES[x.dtype], x.numel() // (2 * width), width, is_gelu)
        return out

    return [
        Kernel("rms_norm", "cpu", rms_norm, lambda x, scale, _: _NORM.fits(x, None, scale)),
        Kernel("add_rms_norm", "cpu", norm, lambda *given: _NORM.fits(*given[:3])),
        Kernel("rope", "cpu", rotate, lambda *given: _ROTATE.fits(*given[:3])),
        Kernel("gelu_tanh", "cpu", gelu, _GELU.fits),
        Kernel("act_and_mul", "cpu", gate, _takes_gate),
    ]


def _takes_gate(x: torch.Tensor, activation: str) -> bool:
    return activation in ("silu", "gelu_tanh") and _GATE.fits(x)
