"""What the kernels of all quantized weights share."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import _objections

FORMAT = "ascend"
SHARED = {"shared": True}
"""Marks a field of a packed stack that does not go by expert."""

Mixers = Callable[[Any], Tensor | None]
"""The matrix that mixes the inputs of a plain weight, if they are mixed."""


def product_kernel(operation: str, run: Callable[..., Tensor], objection: Any) -> Kernel:
    def takes(x: Tensor, weight: Any, *others: object) -> bool:
        """The objection explains a weight that a flag kept from being packed."""
        return bool(weight.format == FORMAT or objection(x, weight, *others))

    return Kernel(operation, "ascend", run, takes, objection)


def to_dtype(x: Tensor, weight: Any, *_: object) -> str | None:
    return _objections.to_dtype(weight.dtype)


def to_grouped(x: Tensor, weight: Any, counts: Tensor) -> str | None:
    return to_dtype(x, weight) or _objections.to_experts(len(counts))


def shared_mixers() -> Mixers:
    @cache
    def mixer(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        signs = [[(-1) ** (i & j).bit_count() for i in range(width)] for j in range(width)]
        return (torch.tensor(signs, device="cpu") / width).to(dtype).to(device)

    return lambda w: mixer(w.mixing, w.dtype, w.scales.device) if w.mixing > 1 else None


def mixed(x: Tensor, mixer: Tensor | None) -> Tensor:
    return x if mixer is None else (x.reshape(-1, len(mixer)) @ mixer).view(x.shape)
