"""How checkpoints store MXFP4. The server imports this, so it leaves the products out."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from vllm_cairn.quantization import LayerFormat
from vllm_cairn_quant_layers.matrices import Matrix, MatrixFormat
from vllm_cairn_quant_layers.schemes import Headers, MatrixScheme

# The endings of the codes' and the scales' names: compressed-tensors', DeepSeek's and gpt-oss's.
_ENDINGS = {
    "mxfp4-pack-quantized": (".weight_packed", ".weight_scale"),
    "matrix": (".weight", ".scale"),
    "stack": ("_blocks", "_scales"),
}


class Mxfp4Scheme(MatrixScheme):
    """Inputs stay floats, even where a GPU would round them too."""

    def accepts(self, format: LayerFormat) -> bool:
        weights, inputs = format.weights, format.inputs
        is_mx = (weights.type, weights.bits, weights.group_size) == ("float", 4, 32)
        return is_mx and format.storage in _ENDINGS and (inputs is None or inputs.dynamic)

    def endings(self, format: LayerFormat) -> Collection[str]:
        return _ENDINGS[format.storage]

    def shape(self, format: LayerFormat, headers: Headers) -> tuple[int, ...]:
        codes, scales = _ENDINGS[format.storage]
        if format.storage == "stack":
            if len(shape := headers[codes].shape) != 4:
                raise headers.misfit(codes, "[experts, outputs, groups, 16]")
            headers.require(codes, ["U8"], (*shape[:3], 16))
        else:
            rows, pairs = headers.matrix(codes, ["U8", "I8"])
            headers.require(codes, ["U8", "I8"], (rows, pairs + -pairs % 16))
            shape = rows, pairs // 16, 16
        headers.require(scales, ["U8", "F8_E8M0"], shape[:-1])
        return *shape[:-2], 32 * shape[-2]

    def matrix(self, format: LayerFormat, tensors: Mapping[str, Tensor]) -> Matrix:
        from vllm_cairn_mxfp4._format import Mxfp4Matrix

        codes, scales = (tensors[end].view(torch.uint8) for end in _ENDINGS[format.storage])
        return Mxfp4Matrix(codes.flatten(1), scales)

    def expected(self, format: LayerFormat, share: int, columns: int) -> MatrixFormat:
        from vllm_cairn_mxfp4._format import format_for

        return format_for(share, columns)
