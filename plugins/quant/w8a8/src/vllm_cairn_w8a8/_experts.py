"""The experts' int8 format."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_cairn.quantization import LayerFormat
from vllm_cairn_moe.experts import ExpertFormat
from vllm_cairn_moe.placement import GroupedProduct, PackedProduct
from vllm_cairn_w8a8 import ops
from vllm_cairn_w8a8._stored import (
    COMPANIONS,
    EITHER_WAY,
    STATIC,
    WEIGHT_OFFSETS,
    require_symmetric,
    scales_of,
)


class Int8Experts(ExpertFormat):
    """Without a `format`, the checkpoint has floats."""

    def __init__(self, format: LayerFormat | None) -> None:
        self._quantizes = format is None
        self._spare = STATIC if format and format.storage == EITHER_WAY else ()
        self._dtype = torch.get_default_dtype()

    def tensors(self, columns: int) -> Mapping[str, tuple[int | None, torch.dtype]]:
        kept = {"weight": (columns, torch.int8), "weight_scale": (None, torch.float32)}
        return dict.fromkeys(COMPANIONS, (0, torch.float32)) | kept

    def stored(self, name: str, tensor: Tensor, columns: int) -> Mapping[str, Tensor] | None:
        if name in WEIGHT_OFFSETS:
            require_symmetric(tensor)
            return {}
        if name == "weight_scale":
            return {name: scales_of(tensor).flatten()}
        if name in self._spare:
            tensor.detach()  # Core refuses a tensor that nothing has touched.
            return {}
        if name != "weight":
            raise ValueError("it is of static W8A8, and experts must be quantized dynamically")
        if not tensor.is_floating_point():
            return {name: tensor}
        if not self._quantizes:
            return None
        codes, scales = ops.quantized(tensor, self._mixing(columns))
        return {name: codes, "weight_scale": scales}

    def pack(self, stacks: Mapping[str, Tensor]) -> GroupedProduct:
        codes, scales = stacks["weight"], stacks["weight_scale"]
        _, rows, columns = codes.shape
        plain = ops.Int8Weight(codes, scales, rows, columns, self._dtype, self._mixing(columns))
        return PackedProduct(ops.grouped_product, ops.pack_int8(plain, False))

    def _mixing(self, columns: int) -> int:
        return ops.mixing_for(columns) if self._quantizes else 1
