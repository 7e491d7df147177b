"""How each tool packs its integers. The server imports this, so it leaves the products out."""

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
    fields,
)
from vllm_cairn_quant_layers.matrices import Matrix, MatrixFormat, require_whole_groups
from vllm_cairn_quant_layers.schemes import FLOATS, Headers, MatrixScheme

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word has each of its eight outputs.


class _WeightsOnly(MatrixScheme):
    source: str
    storages: Collection[str]
    bits: Collection[int] = 4, 8

    @abstractmethod
    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers: ...

    def accepts(self, format: LayerFormat) -> bool:
        weights = format.weights
        return (
            (format.source, weights.type, format.inputs) == (self.source, "int", None)
            and format.storage in self.storages
            and weights.bits in self.bits
            and weights.granularity in ("tensor", "channel", "group")
        )

    def matrix(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Matrix:
        from vllm_cairn_wna16._format import GroupMatrix

        return GroupMatrix(self.integers(format, tensors).checked(format.weights.symmetric))

    def expected(self, format: LayerFormat, share: int, columns: int) -> MatrixFormat:
        from vllm_cairn_wna16._format import GroupFormat

        weights = format.weights
        require_whole_groups(group := weights.group_size or columns, share, columns)
        has_zeros = not weights.symmetric
        return GroupFormat(share, weights.bits, min(group, share), has_zeros, torch.float16)


class CompressedTensors(_WeightsOnly):
    source, storages = "compressed-tensors", ("pack-quantized", "int-quantized", "naive-quantized")

    def endings(self, format: LayerFormat) -> Collection[str]:
        return COMPRESSED

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, int]:
        return compressed_shape(format, headers)

    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers:
        return compressed_integers(format, tensors)


class Gptq(_WeightsOnly):
    """A word of `qweight` has a run of inputs, and one of `qzeros` a run of outputs."""

    source, storages = "gptq", ("gptq", "gptq_v2")

    def endings(self, format: LayerFormat) -> Collection[str]:
        return ".qweight", ".qzeros", ".scales", ".g_idx"

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, int]:
        words, rows = headers.matrix(".qweight", ["I32"])
        columns = words * 32 // format.weights.bits
        _require_groups(format, headers, rows, columns)
        if ".g_idx" in headers:
            headers.require(".g_idx", ["I32", "I64"], (columns,))
        return rows, columns

    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers:
        words, zeros, scales = tensors[".qweight"].T, tensors[".qzeros"], tensors[".scales"].T
        bits = format.weights.bits
        if format.storage == "gptq":  # Its writers take one from each field of a whole word.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        columns = words.shape[1] * 32 // bits
        return Integers(
            lambda rows: fields(words[rows], bits),
            scales,
            fields(zeros, bits).T[: len(scales)],
            columns,
            bits,
            min(format.weights.group_size or columns, columns),
            tensors.get(".g_idx"),
        )


class Awq(_WeightsOnly):
    """A word of `qweight` or of `qzeros` has eight outputs, the even ones first."""

    source, storages, bits = "awq", ("gemm",), (4,)

    def endings(self, format: LayerFormat) -> Collection[str]:
        return ".qweight", ".qzeros", ".scales"

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, int]:
        columns, words = headers.matrix(".qweight", ["I32"])
        _require_groups(format, headers, 8 * words, columns)
        return 8 * words, columns

    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers:
        def by_row(words: Tensor) -> Tensor:
            return fields(words, 4).view(len(words), -1, 8)[..., _AWQ_FIELDS].flatten(1).T

        def codes(rows: slice) -> Tensor:
            first = rows.start // 8
            own = by_row(tensors[".qweight"][:, first : -(-rows.stop // 8)])
            return own[rows.start - 8 * first : rows.stop - 8 * first : rows.step]

        columns = len(tensors[".qweight"])
        group = min(format.weights.group_size or columns, columns)
        return Integers(codes, tensors[".scales"].T, by_row(tensors[".qzeros"]), columns, 4, group)


class ModelSlim(_WeightsOnly):
    """Its description has one group size for all layers, so a layer's follows from its scales."""

    source, storages = "ascend", ("W8A16",)

    def endings(self, format: LayerFormat) -> Collection[str]:
        return ".weight", ".weight_scale", ".weight_offset"

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, int]:
        rows, columns = headers.matrix(".weight", ["I8"])
        scaled, groups = headers.matrix(".weight_scale", FLOATS)
        if scaled != rows or columns % groups:
            raise headers.misfit(".weight_scale", f"[{rows}, a divisor of {columns}]")
        headers.require(".weight_offset", FLOATS, (rows, groups))
        return rows, columns

    def integers(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers:
        codes, scales = tensors[".weight"].view(torch.uint8), tensors[".weight_scale"]
        offsets = tensors[".weight_offset"].float() + 128
        if not (zeros := offsets.to(torch.uint8)).float().equal(offsets):
            raise ValueError("it has a weight_offset that is no int8")
        columns = codes.shape[1]
        group = columns // scales.shape[1]
        return Integers(lambda rows: codes[rows] ^ 128, scales, zeros, columns, 8, group)


def _require_groups(format: LayerFormat, headers: Headers, rows: int, columns: int) -> None:
    groups = -(-columns // (format.weights.group_size or columns))
    headers.require(".scales", FLOATS, (groups, rows))
    headers.require(".qzeros", ["I32"], (groups, -(-rows * format.weights.bits // 32)))
