"""Norms, rotary embedding and gated activations."""

import torch

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._native import DTYPES, Library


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

    def gate(x: torch.Tensor, activation: str) -> torch.Tensor:
        width = x.shape[-1] // 2
        out = torch.empty((*x.shape[:-1], width), dtype=x.dtype)
        gelu = activation == "gelu_tanh"
        library.launch("gate", x, out, DTYPES[x.dtype], x.numel() // (2 * width), width, gelu)
        return out

    return [
        Kernel("rms_norm", "cpu", rms_norm, _takes_norm),
        Kernel("add_rms_norm", "cpu", norm, _takes_added_norm),
        Kernel("rotate", "cpu", rotate, _takes_rotation),
        Kernel("gate", "cpu", gate, _takes_gate),
    ]


def _takes_norm(x: torch.Tensor, scale: torch.Tensor | None, epsilon: float) -> bool:
    if x.dtype not in DTYPES or x.dim() not in (2, 3) or x.stride(-1) != 1:
        return False
    return scale is None or (
        scale.dtype in DTYPES and scale.shape == x.shape[-1:] and scale.is_contiguous()
    )


def _takes_added_norm(
    x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor | None, epsilon: float
) -> bool:
    alike = residual.dtype is x.dtype and residual.shape == x.shape and residual.is_contiguous()
    return alike and _takes_norm(x, scale, epsilon)


def _takes_rotation(
    x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor, adjacent: bool
) -> bool:
    return (
        x.dtype in DTYPES
        and x.stride(2) == 1
        and positions.dtype is torch.int64
        and positions.shape == x.shape[:1]
        and positions.is_contiguous()
        and angles.dtype is x.dtype
        and angles.shape[1] <= x.shape[2]
        and angles.is_contiguous()
    )


def _takes_gate(x: torch.Tensor, activation: str) -> bool:
    known = activation in ("silu", "gelu_tanh")
    return known and x.dtype in DTYPES and x.is_contiguous() and x.shape[-1] % 2 == 0
