"""Rounding a float matrix to four bits, without calibration."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn_quant_layers.matrices import Matrix, Share
from vllm_cairn_quant_layers.nibbles import packed
from vllm_cairn_w4a8._format import Int4Format
from vllm_cairn_w8a8.ops import mixed, mixing_for

_GROUP = 32


def format_for(columns: int) -> Int4Format:
    return Int4Format(columns, _GROUP, torch.bfloat16, mixing_for(columns))


class FloatMatrix(Matrix):
    def __init__(self, values: Tensor) -> None:
        self._values = values
        self.rows, self.columns = values.shape

    def floats(self, rows: slice) -> Tensor:
        return self._values[rows].float()

    def share(self, columns: slice) -> Share:
        format = format_for(columns.stop - columns.start)

        def convert(rows: slice) -> Mapping[str, Tensor]:
            values = mixed(self._values[rows, columns], format.mixing) * format.mixing
            groups = functional.pad(values, (0, -format.columns % _GROUP)).unflatten(
                1, (-1, _GROUP)
            )
            peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))
            scales = (peaks / -8).bfloat16()
            codes = (groups / scales).nan_to_num().round().clamp(-8, 7) + 8
            return {
                "weight": packed(codes.flatten(1)[:, : format.columns]),
                "scales": scales[..., 0],
            }

        return Share(format, convert)
