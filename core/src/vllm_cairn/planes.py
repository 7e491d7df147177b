"""What a cache's memory means, so that it can move between engines that lay it out differently."""

import attrs
from torch import Tensor

from vllm_cairn.indexes import RowIndex

__all__ = ["Plane"]


@attrs.frozen(eq=False)
class Plane:
    """One tensor of a layer's cache, such as its keys.

    Tensor-parallel ranks hold equal shares of its heads, in order, or else all of them.
    """

    data: Tensor
    """[kernel blocks, entries, heads, width]. A block is one span of memory, in any order."""
    group: int
    """Which of `Request.blocks` has its block numbers."""
    index: RowIndex
    tokens: int = 1
    """How many tokens an entry stands for."""
    is_state: bool = False
    """Whether only the entry of a request's latest token counts."""
    window: int | None = None
    """If it is set, the scheduler frees the blocks before so many of the latest tokens."""
    sections: tuple[int, ...] = ()
    """The heads of each tensor, if several lie side by side that are shared out one by one."""
