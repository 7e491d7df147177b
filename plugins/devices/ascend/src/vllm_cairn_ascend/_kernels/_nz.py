"""The NZ format, in which the cube units read a matrix without rearranging it."""

import torch
import torch_npu

_FRACTAL_NZ = 29

HALVES = torch.float16, torch.bfloat16


def to_nz(matrix: torch.Tensor) -> torch.Tensor:
    torch_npu.npu.config.allow_internal_format = True
    tiled: torch.Tensor = torch_npu.npu_format_cast(matrix.contiguous(), _FRACTAL_NZ)
    return tiled
