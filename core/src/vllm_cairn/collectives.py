"""Groups of ranks, and the exchanges between them. All of these may be captured in a graph."""

from __future__ import annotations

from functools import partial
from typing import Any

import attrs
import torch
import torch.distributed as dist
from vllm.distributed import get_tp_group

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite

__all__ = ["Group", "all_gather", "all_reduce", "tensor_group"]


@attrs.frozen
class Group:
    """This process is `rank` of `size`. By default it is alone. `handle` is torch's group."""

    rank: int = 0
    size: int = 1
    handle: Any = None

    def summed(self, x: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `x`, which may be overwritten."""
        if self.size > 1:
            all_reduce(x := x.contiguous(), self)
        return x

    def joined(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        """Every rank's `x`, concatenated along `dim` in the order of the ranks."""
        if self.size == 1:
            return x
        stack, dim = x.new_empty(self.size, *x.shape), dim % x.dim()
        all_gather(x.contiguous(), self, stack.flatten(0, 1))
        return stack.movedim(0, dim).flatten(dim, dim + 1)


def tensor_group() -> Group:
    """The ranks among which `--tensor-parallel-size` splits each layer."""
    group = get_tp_group()
    return Group(group.rank_in_group, group.world_size, group.device_group)


@Composite
def all_reduce(x: torch.Tensor, group: Group) -> None:
    """Replace the contiguous `x` by its sum over the ranks."""
    outside_graph(partial(dist.all_reduce, group=group.handle), x)


@Composite
def all_gather(x: torch.Tensor, group: Group, out: torch.Tensor) -> None:
    """Fill `out` with the rows of each rank's `x` in turn. Both are contiguous."""
    outside_graph(partial(dist.all_gather_into_tensor, group=group.handle), out, x)
