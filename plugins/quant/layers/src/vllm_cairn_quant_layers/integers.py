"""Matrices of whole numbers with scales and zero points, however a checkpoint packs them."""

from collections.abc import Callable, Mapping

import attrs
import torch
from torch import Tensor

from vllm_cairn.quantization import LayerFormat
from vllm_cairn_quant_layers.nibbles import by_column
from vllm_cairn_quant_layers.schemes import FLOATS, Headers

__all__ = [
    "COMPRESSED",
    "Integers",
    "compressed_integers",
    "compressed_shape",
    "fields",
    "finite",
    "unsigned",
]

COMPRESSED = (
    *(".weight", ".weight_packed", ".weight_scale"),
    *(".weight_zero_point", ".weight_shape", ".weight_g_idx"),
)
"""The endings of compressed-tensors' names."""


@attrs.frozen
class Integers:
    """A weight is (code - zero) * scale, with the zero and the scale of its row's group.

    `codes` gives a run of rows as uint8. `scales` and `zeros` are [rows, groups], and without
    `zeros` each is 2 ** (bits - 1). A group is a run of `group` columns, of which the last may be
    short, unless `groups` names each column's.
    """

    codes: Callable[[slice], Tensor]
    scales: Tensor
    zeros: Tensor | None
    columns: int
    bits: int
    group: int
    groups: Tensor | None = None

    def checked(self, is_symmetric: bool) -> "Integers":
        """Refuses impossible values, and drops zero points and an order that say nothing."""
        zeros, groups = self.zeros, self.groups
        if is_symmetric and zeros is not None and (zeros == 2 ** (self.bits - 1)).all():
            zeros = None
        if groups is not None:
            runs = torch.arange(self.columns, device="cpu") // self.group
            if not (groups := groups.long()).sort().values.equal(runs):
                raise ValueError(f"its g_idx does not make groups of {self.group}")
            groups = None if groups.equal(runs) else groups
        return attrs.evolve(self, scales=finite(self.scales), zeros=zeros, groups=groups)

    def floats(self, rows: slice) -> Tensor:
        """Those rows' values, in fp32."""

        def spread(values: Tensor) -> Tensor:
            if self.groups is None:
                return by_column(values[rows].float(), self.group, self.columns)
            return values[rows].float()[:, self.groups]

        zeros = 2.0 ** (self.bits - 1) if self.zeros is None else spread(self.zeros)
        return (self.codes(rows).float() - zeros) * spread(self.scales)

    def groups_of(self, columns: slice) -> slice:
        """The runs that have those columns."""
        return slice(columns.start // self.group, -(-columns.stop // self.group))


def finite(scales: Tensor) -> Tensor:
    """`scales`, unless a `ValueError` refuses them."""
    if not scales.isfinite().all():
        raise ValueError("it has a scale that is not finite")
    return scales


def fields(words: Tensor, bits: int) -> Tensor:
    """The 4-bit or 8-bit fields along the last dimension, from each word's low end, as uint8."""
    # contiguous() would leave a last dimension of one word with any stride.
    both = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return both if bits == 8 else torch.stack([both & 15, both >> 4], -1).flatten(-2)


def unsigned(values: Tensor, bits: int) -> Tensor:
    """Signed integers of so many `bits`, as codes."""
    if ((shifted := values.short() + (1 << bits - 1)) >> bits).any():
        raise ValueError(f"it has a value beyond {bits} bits")
    return shifted.to(torch.uint8)


def compressed_shape(format: LayerFormat, headers: Headers) -> tuple[int, int]:
    """For a `MatrixScheme`, of compressed-tensors' integers, packed or one to a byte."""
    weights, in_word = format.weights, 32 // format.weights.bits
    if format.storage == "pack-quantized":
        rows, columns = headers.matrix(".weight_packed", ["I32"])
        columns *= in_word
    else:
        rows, columns = headers.matrix(".weight", ["I8"])
    groups = -(-columns // (weights.group_size or columns))
    shapes = [(rows, groups)] if weights.granularity != "tensor" else [(1,), ()]
    headers.require(".weight_scale", FLOATS, *shapes)
    if not weights.symmetric or ".weight_zero_point" in headers:
        if headers[".weight_zero_point"].dtype == "I32":
            shapes = [(-(-rows // in_word), groups)]
        headers.require(".weight_zero_point", ["I32", "I8"], *shapes)
    if ".weight_g_idx" in headers:
        headers.require(".weight_g_idx", ["I32", "I64"], (columns,))
    return rows, columns


def compressed_integers(format: LayerFormat, tensors: Mapping[str, Tensor]) -> Integers:
    """From the tensors that `compressed_shape` has passed."""
    bits, is_packed = format.weights.bits, format.storage == "pack-quantized"
    stored = tensors[".weight_packed" if is_packed else ".weight"]
    rows, columns = len(stored), stored.shape[1] * (32 // bits if is_packed else 1)
    if ".weight_shape" in tensors and tensors[".weight_shape"].tolist() != [rows, columns]:
        raise ValueError(f"its weight_shape is not the {[rows, columns]} of its words")

    def by_row(values: Tensor) -> Tensor:
        return values.expand(rows, 1) if values.numel() == 1 else values

    zeros = tensors.get(".weight_zero_point")
    if zeros is not None:  # Packed ones fill their words along the rows.
        is_word = zeros.dtype is torch.int32
        zeros = fields(zeros.T, bits).T[:rows] if is_word else by_row(unsigned(zeros, bits))
    return Integers(
        lambda run: fields(stored[run], bits) if is_packed else unsigned(stored[run], bits),
        by_row(tensors[".weight_scale"]),
        zeros,
        columns,
        bits,
        min(format.weights.group_size or columns, columns),
        tensors.get(".weight_g_idx"),
    )
