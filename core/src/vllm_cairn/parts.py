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

__all__ = ["Linears", "split_vector", "vector"]


@attrs.frozen
class Linears:
    """Makes the linear layers of the module at `prefix`, which is empty for the model itself."""

    engine: VllmConfig
    prefix: str
    bias: bool = False

    def replicated(self, name: str, inputs: int, outputs: int) -> Any:
        """A layer of which every rank has all."""
        return ReplicatedLinear(inputs, outputs, **self._options(name))

    def column_parallel(self, name: str, inputs: int, outputs: int) -> Any:
        """A layer whose outputs are split among the ranks."""
        return ColumnParallelLinear(inputs, outputs, **self._options(name))

    def merged(self, name: str, inputs: int, outputs: list[int], replicated: bool = False) -> Any:
        """Several column-parallel layers with one input, as one matrix."""
        return MergedColumnParallelLinear(
            inputs, outputs, disable_tp=replicated, **self._options(name)
        )

    def qkv(self, name: str, inputs: int, width: int, heads: int, kv_heads: int) -> Any:
        """The projections to queries, keys and values of `width`, split by heads."""
        return QKVParallelLinear(inputs, width, heads, kv_heads, **self._options(name))

    def row_parallel(
        self, name: str, inputs: int, outputs: int, reduce_results: bool = True
    ) -> Any:
        """A layer whose inputs are split among the ranks."""
        return RowParallelLinear(
            inputs, outputs, reduce_results=reduce_results, **self._options(name)
        )

    def _options(self, name: str) -> dict[str, Any]:
        path = f"{self.prefix}.{name}".removeprefix(".")
        return {"bias": self.bias, "quant_config": self.engine.quant_config, "prefix": path}


def vector(*shape: int) -> Any:
    """Make an empty parameter that stays in fp32, for a few values."""
    return torch.nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)


def split_vector(length: int, *shape: int) -> Any:
    """Make a `vector` of which each rank loads only its share of the first dimension."""
    share = vector(length // tensor_group().size, *shape)
    share.weight_loader = sharded_weight_loader(0)
    return share
