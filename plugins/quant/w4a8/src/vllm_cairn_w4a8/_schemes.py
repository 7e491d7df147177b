"""How each tool stores W4A8. The server imports this, so it leaves the products out."""

from abc import abstractmethod
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from vllm_cairn.quantization import LayerFormat
from vllm_cairn_quant_layers.integers import (
    COMPRESSED,
    Integers,
    compressed_integers,
    compressed_shape,
    unsigned,
)
from vllm_cairn_quant_layers.matrices import Matrix, MatrixFormat, require_whole_groups
from vllm_cairn_quant_layers.schemes import FLOATS, Headers, MatrixScheme

_OFFSETS = ".weight_offset", ".weight_offset_second"


class _Int4Scheme(MatrixScheme):
    @abstractmethod
    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers: ...

    def matrix(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Matrix:
        from vllm_cairn_w4a8._format import Int4Matrix

        return Int4Matrix(self.integers(format, tensors).checked(is_symmetric=True))

    def expected(self, format: LayerFormat, share: int, columns: int) -> MatrixFormat:
        from vllm_cairn_w4a8._format import Int4Format

        require_whole_groups(group := format.weights.group_size or columns, share, columns)
        return Int4Format(share, min(group, share), torch.float32)


class CompressedTensors(_Int4Scheme):
    def accepts(self, format: LayerFormat) -> bool:
        weights, inputs = format.weights, format.inputs
        return (
            format.storage in ("pack-quantized", "int-quantized", "naive-quantized")
            and (weights.type, weights.bits, weights.symmetric) == ("int", 4, True)
            and weights.granularity in ("tensor", "channel", "group")
            and inputs is not None
            and (inputs.bits, inputs.granularity, inputs.dynamic) == (8, "token", True)
        )

    def endings(self, format: LayerFormat) -> Collection[str]:
        return COMPRESSED

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, int]:
        return compressed_shape(format, headers)

    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers:
        return compressed_integers(format, tensors)


class ModelSlim(_Int4Scheme):
    """Two rows share their bytes, or in older files each has its own. Groups have second scales.

    `scale_bias` serves a card's operator, and follows from the rest.
    """

    def accepts(self, format: LayerFormat) -> bool:
        return (format.source, format.storage) == ("ascend", "W4A8_DYNAMIC")

    def endings(self, format: LayerFormat) -> Collection[str]:
        return ".weight", ".weight_scale", ".weight_scale_second", ".scale_bias", *_OFFSETS

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, int]:
        stored, columns = headers.matrix(".weight", ["I8"])
        rows, groups = headers.matrix(".weight_scale", FLOATS)
        if rows not in (stored, 2 * stored) or columns % groups:
            raise headers.misfit(".weight_scale", f"[{2 * stored}, 1]")
        if ".weight_scale_second" in headers or ".weight_offset_second" in headers:
            scaled, seconds = headers.matrix(".weight_scale_second", FLOATS)
            if scaled != rows or columns % seconds or groups > 1:
                raise headers.misfit(".weight_scale_second", f"[{rows}, a divisor of {columns}]")
        return rows, columns

    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers:
        stored, scales = tensors[".weight"], tensors[".weight_scale"].float()
        if any(tensors[name].any() for name in _OFFSETS if name in tensors):
            raise ValueError("its weight_offset is not zero, and W4A8 must be symmetric")
        scales = scales * tensors.get(".weight_scale_second", 1)

        def codes(rows: slice) -> Tensor:
            if len(stored) == len(scales):
                return unsigned(stored[rows], 4)
            first = rows.start // 2
            both = stored[first : -(-rows.stop // 2)].view(torch.uint8) ^ 0x88
            own = torch.stack([both & 15, both >> 4], 1).flatten(0, 1)
            return own[rows.start - 2 * first : rows.stop - 2 * first : rows.step]

        columns = stored.shape[1]
        return Integers(codes, scales, None, columns, 4, columns // scales.shape[1])
