"""Short ways for a model plugin to make vLLM's layers."""

from typing import Any

import attrs
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader

from vllm_cairn.collectives import tensor_group


@attrs.frozen
class Linears:
    """Makes the linear layers of the module at `prefix`, which is empty for the model itself."""

    engine: VllmConfig
    prefix: str
    bias: bool = False

    def whole(self, name: str, inputs: int, outputs: int) -> Any:
        return ReplicatedLinear(inputs, outputs, **self._options(name))

    def widening(self, name: str, inputs: int, outputs: int) -> Any:
        return ColumnParallelLinear(inputs, outputs, **self._options(name))

    def merged(self, name: str, inputs: int, outputs: list[int], whole: bool = False) -> Any:
        return MergedColumnParallelLinear(inputs, outputs, disable_tp=whole, **self._options(name))

    def qkv(self, name: str, inputs: int, width: int, heads: int, kv_heads: int) -> Any:
        return QKVParallelLinear(inputs, width, heads, kv_heads, **self._options(name))

    def narrowing(self, name: str, inputs: int, outputs: int, summed: bool = True) -> Any:
        return RowParallelLinear(inputs, outputs, reduce_results=summed, **self._options(name))

    def _options(self, name: str) -> dict[str, Any]:
        path = f"{self.prefix}.{name}".removeprefix(".")
        return {"bias": self.bias, "quant_config": self.engine.quant_config, "prefix": path}


def vector(*shape: int) -> Any:
    """A small parameter, which stays in fp32."""
    return torch.nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)


def split_vector(length: int, *shape: int) -> Any:
    """This rank's share of the first dimension of a `vector`."""
    share = vector(length // tensor_group().size, *shape)
    share.weight_loader = sharded_weight_loader(0)
    return share
