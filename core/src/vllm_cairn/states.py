"""Recurrent state: what a layer declares, and how to read and write it by block."""

import math
from typing import Any

import attrs
import torch

from vllm_cairn.caches import CachedLayer, contiguous_pieces

__all__ = ["RecurrentLayer", "StatePart", "StateShape", "read_blocks", "write_blocks"]


@attrs.frozen
class StatePart:
    """One tensor of what a layer keeps per request."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int | None = None
    """The dimension that tensor-parallel ranks share out: the first or the last.

    Without it, the part moves only between engines whose ranks have the same share.
    """
    sections: tuple[int, ...] = ()
    """The sizes along `axis`, if several tensors lie side by side there."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@attrs.frozen
class StateShape:
    """The spec of a cache whose block holds one state, however many tokens have gone into it."""

    parts: tuple[StatePart, ...]


class RecurrentLayer(CachedLayer):
    """A `CachedLayer` that keeps a state for each request. A plugin supplies its cache kind."""

    state_parts: tuple[StatePart, ...]
    """Set it in the constructor, with the largest part first."""

    @property
    def cache_spec(self) -> StateShape:
        return StateShape(tuple(self.state_parts))

    @property
    def states(self) -> Any:
        """Its `cache`, which has the `parts` as [blocks, *shape], and the step's `index`."""
        return self.cache


def read_blocks(part: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Return `part[blocks]`, at a cost that does not grow with a cache that is not contiguous."""
    pieces, numbers = contiguous_pieces(part, blocks.long())
    return pieces[numbers].view(len(blocks), *part.shape[1:])


def write_blocks(part: torch.Tensor, blocks: torch.Tensor, values: torch.Tensor) -> None:
    """Do `part[blocks] = values`, at a cost that does not grow with the cache."""
    pieces, numbers = contiguous_pieces(part, blocks.long())
    pieces[numbers] = values.reshape(*numbers.shape, *pieces.shape[1:])
