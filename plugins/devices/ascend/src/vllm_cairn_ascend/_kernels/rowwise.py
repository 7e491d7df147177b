"""Norms, rotary embedding and SwiGLU."""

import torch
import torch_npu

from vllm_cairn.kernels import Kernel

_FLOATS = torch.float16, torch.bfloat16, torch.float32


def _rms_norm(x: torch.Tensor, scale: torch.Tensor, epsilon: float) -> torch.Tensor:
    normed: torch.Tensor = torch_npu.npu_rms_norm(x.to(scale.dtype), scale, epsilon)[0]
    return normed.to(x.dtype)


def _add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    terms = x.to(scale.dtype), residual.to(scale.dtype)
    normed, _, total = torch_npu.npu_add_rms_norm(*terms, scale, epsilon)
    return normed.to(x.dtype), total.to(x.dtype)


def _takes_norm(x: torch.Tensor, scale: torch.Tensor | None, epsilon: float) -> bool:
    if scale is None or scale.dtype not in (x.dtype, torch.float32):
        return False
    return scale.shape == x.shape[-1:] and x.dtype in _FLOATS and x.numel() > 0


def _takes_added_norm(
    x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor | None, epsilon: float
) -> bool:
    return (residual.dtype, residual.shape) == (x.dtype, x.shape) and _takes_norm(x, scale, epsilon)


def _rotate(
    x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor, adjacent: bool
) -> torch.Tensor:
    # The operator turns queries and keys together, so it gets half of the heads as each.
    tokens, heads, width = x.shape
    halves = (x, x) if heads == 1 else (x[:, : heads // 2], x[:, heads // 2 :])
    first, second = (half.reshape(tokens, -1).contiguous() for half in halves)
    turned = torch_npu.npu_mrope(
        *(positions, first, second, angles, width),
        mrope_section=[0, 0, 0],  # This is its default too, which it reads from freed memory.
        rotary_mode="interleave" if adjacent else "half",
    )
    return torch.cat(turned[:heads], dim=1).view(x.shape)


def _takes_rotation(
    x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor, adjacent: bool
) -> bool:
    whole_lines = angles.shape[1] % (16 if x.dtype is torch.float32 else 32) == 0
    return x.dtype in _FLOATS and angles.dtype is x.dtype and whole_lines


def _gate(x: torch.Tensor, activation: str) -> torch.Tensor:
    gated: torch.Tensor = torch_npu.npu_swiglu(x)
    return gated


KERNELS = [
    Kernel("rms_norm", "ascend", _rms_norm, _takes_norm),
    Kernel("add_rms_norm", "ascend", _add_rms_norm, _takes_added_norm),
    Kernel("rope", "ascend", _rotate, _takes_rotation),
    Kernel("act_and_mul", "ascend", _gate, lambda x, kind: kind == "silu" and x.dtype in _FLOATS),
]
