"""Finding the parts of a model that tensor parallelism splits, by what they are made of."""

from __future__ import annotations

from typing import Any

import attrs
from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_cairn import StartupError
from vllm_cairn.caches import PagedLayer
from vllm_cairn.loading import towers
from vllm_cairn.states import RecurrentLayer


@attrs.define
class Blocks:
    mixers: list[nn.Module] = attrs.Factory(list)
    """Attention and recurrent blocks, from their input to their output projection."""

    outputs: list[Any] = attrs.Factory(list)
    """Those projections."""

    column_parallel: list[Any] = attrs.Factory(list)
    row_parallel: list[Any] = attrs.Factory(list)
    """The two halves of each MLP."""

    shared: list[Any] = attrs.Factory(list)
    """Those of them that belong to shared experts."""

    embeddings: list[nn.Module] = attrs.Factory(list)

    obstacles: list[str] = attrs.Factory(list)
    """Modules that would exchange or mix tokens in some other way."""

    skipped: list[nn.Module] = attrs.Factory(list)

    @classmethod
    def of(cls, model: nn.Module) -> Blocks:
        blocks = cls(skipped=towers(model))
        blocks._visit("the model", model, beside_experts=False)
        return blocks

    def refuse_obstacles(self, remedy: str) -> None:
        if self.obstacles:
            raise StartupError(
                f"Tokens cannot be sharded around {self.obstacles[0]}, which is not a plain "
                "attention block or MLP.",
                remedy,
            )

    def _visit(self, name: str, module: nn.Module, beside_experts: bool) -> None:
        if module in self.skipped:
            return
        row_parallel = _split_children(module, RowParallelLinear)
        if _mixes(module):
            if len(row_parallel) != 1 or not row_parallel[0].reduce_results:
                self.obstacles.append(name)
            if row_parallel:
                self.mixers.append(module)
                self.outputs += [layer for layer in row_parallel if layer.reduce_results]
                return
        column_parallel = _split_children(module, ColumnParallelLinear)
        # A shared expert leaves its sum to the routed ones, which know about the shards.
        summed = beside_experts or all(layer.reduce_results for layer in row_parallel)
        paired = bool(column_parallel) == bool(row_parallel) and not any(
            w.gather_output for w in column_parallel
        )
        if not (summed and paired):
            self.obstacles.append(name)
        # A module may be reachable by two names.
        self.column_parallel += [
            layer for layer in column_parallel if layer not in self.column_parallel
        ]
        self.row_parallel += [layer for layer in row_parallel if layer not in self.row_parallel]
        if beside_experts and not any(layer.reduce_results for layer in row_parallel):
            self.shared += [x for x in column_parallel + row_parallel if x not in self.shared]
        is_table = isinstance(module, VocabParallelEmbedding)
        if is_table and not isinstance(module, ParallelLMHead) and module not in self.embeddings:
            self.embeddings.append(module)

        for child_name, child in module.named_children():
            path = child_name if name == "the model" else f"{name}.{child_name}"
            self._visit(path, child, _has_experts(module))


def _split_children(module: nn.Module, kind: type[Any]) -> list[Any]:
    return [child for child in module.children() if isinstance(child, kind) and child.tp_size > 1]


def _is_mixer(module: nn.Module) -> bool:
    return isinstance(module, AttentionLayerBase | PagedLayer | RecurrentLayer)


def _mixes(module: nn.Module) -> bool:
    """Whether it is the innermost module with both a mixer and a row-parallel layer, or a stray."""

    def is_open(inner: nn.Module) -> bool:
        if _split_children(inner, RowParallelLinear):
            return False
        return _is_mixer(inner) or any(map(is_open, inner.children()))

    if not _split_children(module, RowParallelLinear):
        return _is_mixer(module)
    return _is_mixer(module) or any(map(is_open, module.children()))


def _has_experts(module: nn.Module) -> bool:
    """As a child, or inside vLLM's runner of experts."""
    near = [each for child in module.children() for each in (child, *child.children())]
    return any(getattr(each, "takes_token_shards", False) for each in near)
