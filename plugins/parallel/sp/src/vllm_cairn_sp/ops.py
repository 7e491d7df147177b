"""A float matrix product together with its exchange, for a device to overlap the two."""

from torch import Tensor

from vllm_cairn.collectives import Group
from vllm_cairn.kernels import Composite
from vllm_cairn.ops import Weight, linear

__all__ = ["gather_linear", "linear_scatter", "linear_sum"]


@Composite
def gather_linear(x: Tensor, weight: Weight, group: Group) -> Tensor:
    """The product of every rank's rows."""
    return linear(group.all_gather(x), weight, None, x.dtype)


@Composite
def linear_scatter(x: Tensor, weight: Weight, group: Group) -> Tensor:
    """This rank's run of the rows of the sum of every rank's product."""
    return group.reduce_scatter(linear(x, weight, None, x.dtype))


@Composite
def linear_sum(x: Tensor, weight: Weight, group: Group) -> Tensor:
    """All of that sum."""
    return group.all_reduce(linear(x, weight, None, x.dtype))
