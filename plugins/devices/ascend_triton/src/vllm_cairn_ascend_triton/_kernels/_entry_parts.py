"""What the kernels of DeepSeek V4 and of sparse attention share."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn_ascend_triton._launching import inlined

FLOATS = torch.float32, torch.float16, torch.bfloat16
TILE = 8192
"""The fp32 values that a vector core works on at once, which leaves room for a few copies."""


def has_rows(x: Tensor) -> bool:
    """Whether it holds floats, in rows that are each contiguous."""
    return x.dtype in FLOATS and x.stride(-1) == 1


def holds_entries(cache: PagedCache, width: int, plane: Tensor | None = None) -> bool:
    """Whether its keys, or that `plane`, are floats of this `width`, contiguous in each block."""
    plane = cache.keys if plane is None else plane
    fits = plane.shape[2:] == (1, width) and plane[0].is_contiguous()
    return fits and type(cache) is PagedCache and plane.dtype in FLOATS


def norm_of(norm: Any) -> tuple[Tensor | None, Tensor | None, float]:
    """A kernel's arguments for `normed`."""
    return (norm.scale, norm.bias, norm.epsilon) if norm else (None, None, 0.0)


def values_of(x: Tensor) -> Tensor:
    """A plan knows only the values of small tensors."""
    return torch.zeros(x.shape, dtype=torch.int64, device="cpu") if x.is_meta else x.long()


@inlined
def inverse_rms(x: tl.tensor, epsilon: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Of rows that are zero beyond `WIDTH`."""
    return (1 / tl.sqrt(tl.sum(x * x, 1) / WIDTH + epsilon))[:, None]


@inlined
def scaled(
    x: tl.tensor, scale: tl.tensor, bias: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The end of a norm, for rows that hold its channels from the `FIRST` on."""
    channels = tl.arange(0, x.shape[1])
    x *= tl.load(scale + FIRST + channels, channels < WIDTH - FIRST, 0.0).to(tl.float32)[None, :]
    if bias is not None:
        x += tl.load(bias + FIRST + channels, channels < WIDTH - FIRST, 0.0).to(tl.float32)[None, :]
    return x


@inlined
def normed(
    x: tl.tensor, scale: tl.tensor, bias: tl.tensor, epsilon: float, WIDTH: tl.constexpr
) -> tl.tensor:
    """The RMS norm of such rows, if there is a `scale`."""
    if scale is not None:
        x = scaled(x * inverse_rms(x, epsilon, WIDTH), scale, bias, 0, WIDTH)
    return x
