"""Norms, rotary embedding and SwiGLU."""

from typing import Any

import torch
import torch_npu

from vllm_cairn import ops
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
    heads = x.shape[1]
    halves = (x, x) if heads == 1 else (x[:, : heads // 2], x[:, heads // 2 :])
    turned = _rotate_pair(*halves, positions, ops.Rotary(angles, adjacent), None, None)
    return turned[0] if heads == 1 else torch.cat(turned, dim=1)


def _rotate_pair(query: torch.Tensor, key: torch.Tensor, *others: Any) -> tuple[Any, Any]:
    positions, rotary, *norms = others
    both = zip((query, key), norms, strict=True)
    first, second = (ops.rms_norm(x, *norm) if norm else x.contiguous() for x, norm in both)
    first, second = torch_npu.npu_mrope(
        *(positions, first.flatten(1), second.flatten(1), rotary.angles, query.shape[2]),
        mrope_section=[0, 0, 0],  # This is its default too, which it reads from freed memory.
        rotary_mode="interleave" if rotary.adjacent else "half",
    )
    return first.view(query.shape), second.view(key.shape)


def _takes_pair(query: torch.Tensor, key: torch.Tensor | None, *others: Any) -> bool:
    positions, rotary, *_ = others
    is_plain = key is not None and key.dtype is query.dtype and rotary.axes is None
    return is_plain and _takes_rotation(query, positions, rotary.angles, rotary.adjacent)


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
    Kernel("rope_pair", "ascend", _rotate_pair, _takes_pair),
    Kernel("act_and_mul", "ascend", _gate, lambda x, kind: kind == "silu" and x.dtype in _FLOATS),
]
