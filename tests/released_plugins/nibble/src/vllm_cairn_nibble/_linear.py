"""A matrix as two codes to a byte, each from -7 to 7, and a scale for each group of inputs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm_cairn import StartupError
from vllm_cairn.kernels import Operation

from . import METHOD

GROUP = 32


@Operation
def int4_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`codes` is uint8 [rows, groups, GROUP / 2], and `scales` is fp32 [rows, groups, 1]."""
    levels = torch.cat([codes & 15, codes >> 4], dim=-1).float() - 8
    return functional.linear(x, (levels * scales).flatten(1).to(x.dtype), bias)


class Int4Linear(LinearMethodBase):
    """One layer's weight format. It sees only this rank's share of the matrix."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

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
        if input_size_per_partition % GROUP:
            raise StartupError(
                f"{self._prefix} has {input_size_per_partition} inputs on each rank, "
                f"but {METHOD} needs a multiple of {GROUP}.",
                "Start without --quantization, or with fewer tensor-parallel ranks.",
            )
        shape = sum(output_partition_sizes), input_size_per_partition
        layer.weight = nn.Parameter(torch.empty(shape, dtype=params_dtype), requires_grad=False)
        # With these, the layer's loader cuts out this rank's share.
        vars(layer.weight).update(attributes, input_dim=1, output_dim=0)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        groups = layer.weight.data.float().unflatten(1, (-1, GROUP))
        scales = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 7
        low, high = ((groups / scales).round() + 8).to(torch.uint8).chunk(2, dim=-1)
        layer.register_buffer("codes", low | high << 4)
        layer.register_buffer("scales", scales)
        layer.weight.data = layer.weight.new_empty(0)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return int4_linear(x, layer.codes, layer.scales, bias)
