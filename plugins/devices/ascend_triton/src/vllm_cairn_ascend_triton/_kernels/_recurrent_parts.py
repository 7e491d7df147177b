"""What the kernels of recurrent layers share."""

from itertools import pairwise
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from vllm_cairn_ascend_triton._launching import inlined

FLOATS = torch.float32, torch.float16, torch.bfloat16


def is_dense(x: Tensor) -> bool:
    """Whether all that lies behind each index of its first dimension is contiguous."""
    size = 1
    for count, stride in zip(x.shape[:0:-1], x.stride()[:0:-1], strict=True):
        if count > 1 and stride != size:
            return False
        size *= count
    return True


def row_lengths(arguments: Any) -> tuple[list[int], list[int]]:
    """The tokens in each of a launch's short rows, and in each of the others."""
    short, rows = arguments.row_counts.tolist()
    lengths = [stop - first for first, stop in pairwise(arguments.starts[: rows + 1].tolist())]
    return lengths[:short], lengths[short:]


@inlined
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@inlined
def step_of(z: tl.tensor, least: float, most: float) -> tl.tensor:
    """A softplus within limits. Mamba2's steps are tiny, and would drown in 1 + e."""
    e = tl.exp(-tl.abs(z))
    series = e * (1 - e * (1 / 2 - e * (1 / 3 - e * (1 / 4))))
    softplus = tl.maximum(z, 0.0) + tl.where(e < 1 / 32, series, tl.log(1 + e))
    return tl.minimum(tl.maximum(softplus, least), most)


@inlined
def log_decay_of(
    z: tl.tensor, rate: tl.tensor, least: float, most: float, FLOOR: tl.constexpr
) -> tl.tensor:
    return -rate * step_of(z, least, most) if FLOOR is None else FLOOR * sigmoid(rate * z)


@inlined
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Of each row."""
    return 1 / tl.sqrt(tl.sum(x * x, 1) + 1e-6)


@inlined
def turn_after(turn: tl.tensor, items: tl.tensor) -> tl.tensor:
    """This program's first item of the next row, so that rows of few items take turns."""
    return (turn + tl.num_programs(0) - items % tl.num_programs(0)) % tl.num_programs(0)
