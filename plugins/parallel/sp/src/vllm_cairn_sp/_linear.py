"""Linear layers that do their own exchange, around whatever format their weights have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_cairn.collectives import Group, padded
from vllm_cairn.loading import float_weight
from vllm_cairn.ops import Weight
from vllm_cairn_sp import ops


class _Exchanging:
    """Takes the place of a layer's `quant_method`."""

    def __init__(self, layer: Any, group: Group) -> None:
        self._layer, self._format = layer, layer.quant_method
        self._group = group
        # Not the bias of one call: only one rank adds a row-parallel layer's.
        self._weight: Weight | None = float_weight(layer) if layer.bias is None else None

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product: Tensor = self._format.apply(self._layer, x, bias)
        return product

    def _in_equal_runs(self, x: Tensor) -> Tensor:
        return padded(x, len(x) + -len(x) % self._group.size)


class Gathering(_Exchanging):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._weight:
            return ops.gather_linear(x, self._weight, self._group)
        return self._product(self._group.all_gather(x), bias)


class Scattering(_Exchanging):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self._in_equal_runs(x)
        if self._weight:
            return ops.linear_scatter(x, self._weight, self._group)
        return self._group.reduce_scatter(self._product(x, bias))


class Summing(_Exchanging):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._weight:
            return ops.linear_sum(x, self._weight, self._group)
        return self._group.all_reduce(self._product(x, bias))


@attrs.frozen
class Regrouping:
    """FlashComm2's two groups. Runs of ranks trade heads for tokens, and the runs then sum."""

    trading: Group
    summing: Group

    @classmethod
    @functools.lru_cache(maxsize=1)  # A model that is loaded again must not make more groups.
    def of(cls, tensor: Group, summing_size: int) -> Regrouping:
        """Every worker calls this. Tensor-parallel ranks have consecutive numbers."""
        grid = torch.arange(dist.get_world_size(), device="cpu")
        grid = grid.view(-1, summing_size, tensor.size // summing_size)

        def rows_of(ranks: Tensor) -> Group:
            handle: Any = dist.new_subgroups_by_enumeration(ranks.flatten(0, 1).tolist())[0]
            return Group(handle.rank(), handle.size(), handle)

        return cls(rows_of(grid), rows_of(grid.mT))

    def make_room(self, layer: Any) -> None:
        """Have an empty row-parallel layer load the columns of its whole run of ranks."""
        _split_among(layer, self.summing)


def keep_whole(layer: Any) -> None:
    """Have an empty column- or row-parallel layer load all of its matrix."""
    _split_among(layer, Group())


def _split_among(layer: Any, fewer: Group) -> None:
    factor, by_inputs = layer.tp_size // fewer.size, isinstance(layer, RowParallelLinear)
    layer.tp_rank, layer.tp_size = fewer.rank, fewer.size
    if by_inputs:
        layer.input_size_per_partition *= factor
    else:
        layer.output_size_per_partition *= factor
        layer.output_partition_sizes = [size * factor for size in layer.output_partition_sizes]
    layer.update_param_tp_status()
    for parameter in layer.parameters():
        if (
            dim := getattr(parameter, "input_dim" if by_inputs else "output_dim", None)
        ) is not None:
            parameter.data = torch.cat([parameter.data] * factor, dim)


class Trading(_Exchanging):
    def __init__(self, layer: Any, group: Group, regrouping: Regrouping, sharded: bool) -> None:
        super().__init__(layer, group)
        self._regrouping = regrouping
        self._sharded = sharded

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        trading, summing = self._regrouping.trading, self._regrouping.summing
        # A rank takes the shards of those with which it will sum, and so ends up with its own.
        shards = self._in_equal_runs(x).unflatten(0, (summing.size, trading.size, -1))
        (by_source,) = trading.all_to_all(shards.transpose(0, 1))
        whole_run = by_source.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
        own = summing.reduce_scatter(self._product(whole_run, bias))
        return own if self._sharded else self._group.all_gather(own)[: len(x)]


def install(layer: Any, exchange: Callable[[Any], object], batched: bool) -> None:
    """`batched` layers get [1, tokens, width], whose token count vLLM would not let change."""
    layer.quant_method = exchange(layer)
    layer.reduce_results = False
    if batched:
        layer.register_forward_pre_hook(lambda _, args: args[0].flatten(0, -2))
        layer.register_forward_hook(lambda _, __, result: result[None])
