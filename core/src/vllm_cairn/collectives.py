"""Groups of ranks, and the exchanges between them. Those of tensors may be captured in a graph."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Self, TypeVar

import attrs
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import (
    GroupCoordinator,
    get_dp_group,
    get_pcp_group,
    get_pp_group,
    get_tp_group,
    model_parallel_is_initialized,
)

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite

__all__ = [
    "Group",
    "TokenShards",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "from_every_rank",
    "on_every_rank",
    "padded",
    "reduce_scatter",
    "sibling",
    "tensor_group",
]

_log = logging.getLogger("vllm.cairn")
_Result = TypeVar("_Result")


@attrs.frozen
class Group:
    """A process group, in which this process is `rank` of `size`. `handle` is torch's group.

    By default it is alone. Every rank must make the same calls, with tensors of the same shapes.
    """

    rank: int = 0
    size: int = 1
    handle: Any = None

    @classmethod
    def of(cls, group: GroupCoordinator) -> Self:
        """Wrap one of vLLM's groups."""
        return cls(group.rank_in_group, group.world_size, group.device_group)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's `x`, which may be overwritten."""
        if self.size > 1:
            all_reduce(x := x.contiguous(), self)
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, and return this rank's slice of dimension 0."""
        if self.size == 1:
            return x
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        reduce_scatter(x.contiguous(), self, out)
        return out

    def all_gather(self, x: Tensor, dim: int = 0) -> Tensor:
        """Return every rank's `x`, concatenated along `dim` in the order of the ranks."""
        if self.size == 1:
            return x
        stack, dim = x.new_empty(self.size, *x.shape), dim % x.dim()
        all_gather(x.contiguous(), self, stack.flatten(0, 1))
        return stack.movedim(0, dim).flatten(dim, dim + 1)

    def all_gather_rows(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Gather several tensors of equal length along dimension 0, in one exchange."""
        return tensors if self.size == 1 else _as_one(self.all_gather, tensors)

    def all_to_all(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Send row i of each tensor to rank i. Row i of each result came from there."""

        def exchange(x: Tensor) -> Tensor:
            all_to_all(x := x.contiguous(), self, out := torch.empty_like(x))
            return out

        return tensors if self.size == 1 else _as_one(exchange, tensors)


def _as_one(exchange: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """An exchange costs more than a copy, so the tensors' rows travel side by side, as bytes."""
    if len(tensors) == 1:
        return [exchange(tensors[0])]
    parts = [x.contiguous().view(-1).view(torch.int8).view(len(x), -1) for x in tensors]
    arrived = exchange(torch.cat(parts, dim=1)).split([part.shape[1] for part in parts], dim=1)
    return [
        part.contiguous().view(x.dtype).view(-1, *x.shape[1:])
        for part, x in zip(arrived, tensors, strict=True)
    ]


def padded(x: Tensor, rows: int, value: int = 0) -> Tensor:
    """Return `x` with rows of `value` appended, so that it has `rows` in all."""
    if len(x) == rows:
        return x
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), value)])


def tensor_group() -> Group:
    """The ranks among which `--tensor-parallel-size` splits each layer."""
    return Group.of(get_tp_group()) if model_parallel_is_initialized() else Group()


def from_every_rank(value: Any, group: GroupCoordinator | None = None) -> list[Any]:
    """The picklable `value` of each rank of `group`, or else of the engine. It is slow."""
    values = [value]
    for each in [group] if group else [get_tp_group(), get_pcp_group(), get_pp_group()]:
        if each.world_size > 1:
            gathered: list[Any] = [None] * each.world_size
            dist.all_gather_object(gathered, values, group=each.cpu_group)
            values = [item for items in gathered for item in items]
    return values


def on_every_rank(step: Callable[[], _Result], failure: str) -> _Result:
    """The result of `step`, which each rank runs by itself, in engines that share experts too.

    If it raises on any, all raise a `ValueError` that says `failure` and then why. It is slow.
    """
    fault = None
    try:
        result = step()
    except Exception as error:
        _log.debug("%s.", failure, exc_info=True)
        fault = str(error) or repr(error)
    fault = next(filter(None, from_every_rank(fault)), None)
    if fault := next(filter(None, from_every_rank(fault, get_dp_group())), None):
        raise ValueError(f"{failure}: {fault}")
    return result


class TokenShards(Group):
    """A slot: the ranks that each hold a share of the tokens between attention blocks.

    If it has several, they are the tensor-parallel ones, and a row-parallel layer always gives
    finished sums for this rank's share. A module that sums over them in another way must read this
    slot, and say so with `takes_token_shards = True`.
    """


@Composite
def all_reduce(x: Tensor, group: Group) -> None:
    """Replace `x` by its sum over the ranks. It must be contiguous."""
    outside_graph(partial(dist.all_reduce, group=group.handle), x)


@Composite
def all_gather(x: Tensor, group: Group, out: Tensor) -> None:
    """Fill `out` with every rank's `x`, along dimension 0. Both must be contiguous."""
    outside_graph(partial(dist.all_gather_into_tensor, group=group.handle), out, x)


@Composite
def reduce_scatter(x: Tensor, group: Group, out: Tensor) -> None:
    """Fill `out` with this rank's slice of dimension 0 of the sum. Both must be contiguous."""
    outside_graph(partial(dist.reduce_scatter_tensor, group=group.handle), out, x)


@Composite
def all_to_all(x: Tensor, group: Group, out: Tensor) -> None:
    """Fill `out` with this rank's slice of dimension 0 of every rank's `x`. Both are contiguous."""
    outside_graph(partial(dist.all_to_all_single, group=group.handle), out, x)


@cache
def sibling(group: GroupCoordinator, name: str) -> Any:
    """Another communicator for the same ranks. Every rank must help to make it, so it is kept."""
    return group.make_sibling_device_group(name)
