"""Eight codes to an int32, the first in its lowest bits, each stored with 8 added."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_cairn import StartupError
from vllm_cairn.kernels import Operation


@Operation
def int4_linear(x: Tensor, words: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`words` is int32 [rows, columns / 8], and `scales` is [rows, groups]."""
    codes = (words[..., None] >> torch.arange(0, 32, 4, device=x.device) & 15) - 8
    matrix = codes.view(*scales.shape, -1) * scales[..., None]
    return functional.linear(x, matrix.flatten(1).to(x.dtype), bias)


class Int4Linear(LinearMethodBase):
    def __init__(self, group_size: int) -> None:
        self._group_size = group_size

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        rows, columns = sum(output_partition_sizes), input_size_per_partition
        if columns % self._group_size:
            cause = f"A rank has {columns} of a layer's inputs, which cuts a group in two."
            raise StartupError(cause, "Use fewer tensor-parallel ranks.")
        stored = {
            "weight_packed": torch.empty(rows, columns // 8, dtype=torch.int32),
            "weight_scale": torch.empty(rows, columns // self._group_size, dtype=params_dtype),
            "weight_shape": torch.empty(2, dtype=torch.int64),
        }
        for name, tensor in stored.items():
            layer.register_parameter(name, parameter := nn.Parameter(tensor, requires_grad=False))
            # With these, the layer's loader cuts out this rank's share.
            vars(parameter).update(attributes, input_dim=1, output_dim=0)
        vars(layer.weight_shape)["weight_loader"] = lambda own, given, *_: own.copy_(given)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return int4_linear(x, layer.weight_packed, layer.weight_scale, bias)
