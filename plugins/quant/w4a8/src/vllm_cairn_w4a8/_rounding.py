"""Rounding a float matrix to four bits, without calibration.

An error costs more in a column whose inputs are large. In a trained matrix, such a column has small
weights, or a few outstanding ones. Mixing would spread every error evenly over a block's columns.
So each weight's error is passed on to the block's later weights, such that little falls on those.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn_quant_layers.matrices import Matrix, Share
from vllm_cairn_quant_layers.nibbles import packed
from vllm_cairn_w4a8._format import Int4Format
from vllm_cairn_w4a8.ops import BLOCK, GROUP, round_to_int4
from vllm_cairn_w8a8.ops import mixed, mixing_for

_LEAST_ENERGY = 0.01  # Of the mean: a column of zeros says nothing of its input.
_MOST_EXCESS = 10  # Of a column's peak over the mean one. More would spoil its neighbours.
_TINY = 1e-30


def format_for(columns: int) -> Int4Format:
    return Int4Format(columns, GROUP, torch.bfloat16, mixing_for(columns))


class FloatMatrix(Matrix):
    def __init__(self, values: Tensor) -> None:
        self._values = values
        self.rows, self.columns = values.shape

    def floats(self, rows: slice) -> Tensor:
        return self._values[rows].float()

    def share(self, columns: slice) -> Share:
        width = columns.stop - columns.start
        format, device = format_for(width), self._values.device

        def in_blocks(rows: slice) -> Tensor:
            own = functional.pad(self._values[rows, columns].float(), (0, -width % BLOCK))
            return own.reshape(len(own), -1, BLOCK).permute(1, 2, 0)

        tolerances = _tolerances(map(in_blocks, self.slabs(slice(0, self.rows))))
        mixer = mixed(torch.eye(BLOCK, device=device), format.mixing) * format.mixing
        factors = torch.linalg.cholesky((mixer * tolerances[:, None]) @ mixer)
        passing = (factors / factors.diagonal(dim1=1, dim2=2)[:, None]).contiguous()

        def convert(rows: slice) -> Mapping[str, Tensor]:
            codes, scales = round_to_int4(mixer @ in_blocks(rows), passing)
            return {
                "weight": packed(codes.flatten(0, 1)[:width].T + 8),
                "scales": scales.flatten(0, 1)[: -(-width // GROUP)].T,
            }

        return Share(format, convert)


def _tolerances(slabs: Iterable[Tensor]) -> Tensor:
    """How much squared error each column can bear, from slabs of [blocks, columns, rows]."""
    sums, peaks = zip(*((each.square().sum(2), each.abs().amax(2)) for each in slabs), strict=True)
    energies, peak = torch.stack(sums).sum(0), torch.stack(peaks).amax(0)
    if not energies.isfinite().all():
        raise ValueError("it has a weight that is not finite")
    energies = energies / energies.mean().clamp(min=_TINY) + _LEAST_ENERGY
    excess = (peak / peak.mean().clamp(min=_TINY)).clamp(1, _MOST_EXCESS)
    return energies / excess.square()
