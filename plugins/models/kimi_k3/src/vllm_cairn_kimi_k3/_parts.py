"""Short ways to make vLLM's layers."""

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


@attrs.frozen
class Linears:
    """Makes the linear layers of the module at `prefix`. None has a bias."""

    engine: VllmConfig
    prefix: str

    def whole(self, name: str, inputs: int, outputs: int) -> Any:
        return ReplicatedLinear(inputs, outputs, **self._options(name))

    def widening(self, name: str, inputs: int, outputs: int) -> Any:
        return ColumnParallelLinear(inputs, outputs, **self._options(name))

    def merged(self, name: str, inputs: int, outputs: list[int]) -> Any:
        return MergedColumnParallelLinear(inputs, outputs, **self._options(name))

    def narrowing(self, name: str, inputs: int, outputs: int) -> Any:
        return RowParallelLinear(inputs, outputs, **self._options(name))

    def _options(self, name: str) -> dict[str, Any]:
        quantization = self.engine.quant_config
        return {"bias": False, "quant_config": quantization, "prefix": f"{self.prefix}.{name}"}


def vector(*shape: int) -> Any:
    """A small parameter, which stays in fp32."""
    return torch.nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)
