"""The slot for where experts lie among the ranks, and for how tokens reach them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
from torch import Tensor

from vllm_cairn.collectives import Group, TokenShards, tensor_group
from vllm_cairn.slots import filled
from vllm_cairn_moe import ops

__all__ = ["GroupedProduct", "PackedProduct", "Placement", "Shared"]

GroupedProduct = Callable[[Tensor, Tensor], Tensor]
"""Takes rows that are sorted by expert, and each expert's count. Any rows after those get junk."""

Shared = Callable[[], Tensor] | None
"""Gives the shared experts' answer. It is called as late as it can be."""


@attrs.frozen
class PackedProduct:
    """A `GroupedProduct` whose experts can be moved: `operation(x, weight, counts)`.

    `weight` is an attrs object, and may have others in its fields, or lists of them. Each tensor
    among them is contiguous and has an equal run for each expert in turn, and nothing else depends
    on which experts those are. A field with `metadata={"shared": True}` is the same for any expert.
    """

    operation: Callable[[Tensor, Any, Tensor], Tensor]
    weight: Any

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.operation(x, self.weight, counts)

    def tensors(self) -> list[Tensor]:
        """Those that have a run for each expert."""
        return list(_tensors_in(self.weight))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif attrs.has(type(value)):
        fields = (each for each in attrs.fields(type(value)) if not each.metadata.get("shared"))
        yield from _tensors_in([getattr(value, each.name) for each in fields])


class Placement:
    """By default, each tensor-parallel rank has a slice of every one of the `count` experts."""

    held: Sequence[int]
    """The experts on this rank, in the order of its stacks. Other ranks may have them too."""

    slicing: Group
    """The ranks that split their inner width."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.held = range(count)
        self.tensor = self.slicing = tensor_group()
        self.shards = filled(TokenShards)()

    def answer(self, choices: Sequence[Tensor], run: GroupedProduct, shared: Shared) -> Tensor:
        """Each token's weighted sum of its experts, plus `shared`, for `finished` to complete.

        `choices` has the tokens, their weights and their experts. `run` applies the held experts.
        """
        if self.shards.size == 1:
            return self.answer_here(choices, run, shared)
        total = self.shards.reduce_scatter(
            self.answer_here(self.shards.all_gather_rows(*choices), run)
        )
        return total + shared() if shared else total

    def answer_here(
        self, choices: Sequence[Tensor], run: GroupedProduct, shared: Shared = None
    ) -> Tensor:
        """The part of that sum which this rank's weights give."""
        x, weights, chosen = choices
        rows, places, counts = ops.dispatch(x, chosen, self.count)
        return ops.combine(run(rows, counts), places, weights, shared() if shared else None)

    def finished(self, answer: Tensor) -> Tensor:
        """Add up the tensor-parallel ranks' parts. With sharded tokens there are none."""
        return self.tensor.all_reduce(answer) if self.shards.size == 1 else answer
