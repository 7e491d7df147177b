"""The NZ format, in which the cube units read a matrix without rearranging it."""

import torch

from vllm_cairn_ascend._formats import NZ, in_format

HALVES = torch.float16, torch.bfloat16
_TILE_ROWS, _TILE_ROW_BYTES = 16, 32


def to_nz(matrix: torch.Tensor) -> torch.Tensor:
    return in_format(matrix, NZ)


def suits_nz(matrices: torch.Tensor) -> bool:
    """Whether a product takes this matrix in NZ, or a grouped product this stack."""
    *stacked, rows, columns = matrices.shape
    if matrices.dtype not in (*HALVES, torch.int8):
        return False
    if stacked:
        return rows % _TILE_ROWS == columns * matrices.element_size() % _TILE_ROW_BYTES == 0
    return min(rows, columns) > 1
