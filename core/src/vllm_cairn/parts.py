"""Short ways for a model plugin to make vLLM's layers."""

from typing import Any

import attrs
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader

from vllm_cairn.collectives import tensor_group


@attrs.frozen
class Linears:
    """Makes the linear layers of the module at `prefix`. None has a bias."""

    engine: VllmConfig
    prefix: str

    def whole(self, name: str, inputs: int, outputs: int) -> Any:
        return ReplicatedLinear(inputs, outputs, **self._options(name))

    def widening(self, name: str, inputs: int, outputs: int) -> Any:
        return ColumnParallelLinear(inputs, outputs, **self._options(name))

    def merged(self, name: str, inputs: int, outputs: list[int], whole: bool = False) -> Any:
        return MergedColumnParallelLinear(inputs, outputs, disable_tp=whole, **self._options(name))

    def narrowing(self, name: str, inputs: int, outputs: int, summed: bool = True) -> Any:
        return RowParallelLinear(inputs, outputs, reduce_results=summed, **self._options(name))

    def _options(self, name: str) -> dict[str, Any]:
        quantization = self.engine.quant_config
        return {"bias": False, "quant_config": quantization, "prefix": f"{self.prefix}.{name}"}


def vector(*shape: int) -> Any:
    """A small parameter, which stays in fp32."""
    return torch.nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)


def split_vector(length: int, *shape: int) -> Any:
    """This rank's share of the first dimension of a `vector`."""
    share = vector(length // tensor_group().size, *shape)
    share.weight_loader = sharded_weight_loader(0)
    return share
