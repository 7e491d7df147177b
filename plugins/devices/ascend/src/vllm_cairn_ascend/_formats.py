"""Changing the layout of a tensor's storage."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch_npu

ND, NZ = 2, 29


def in_format(tensor: torch.Tensor, code: int) -> torch.Tensor:
    """A copy of the plain `tensor`, in one of the card's own formats."""
    # The cast rearranges the whole storage by the shape that it was made with, so no view will do.
    return _cast(tensor.clone(memory_format=torch.contiguous_format), code)


@contextmanager
def editing(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """torch_npu copies a tensor in NZ as it lies only if it copies all of it, into its like."""
    if int(torch_npu.get_npu_format(tensor)) != NZ:
        yield tensor
        return
    yield (plain := torch_npu.npu_format_cast(tensor, ND))
    tensor.copy_(_cast(plain, NZ))


def _cast(whole: torch.Tensor, code: int) -> torch.Tensor:
    # Only for the cast. While this is on, convolutions are compiled as they are called.
    torch_npu.npu.config.allow_internal_format = True
    try:
        cast: torch.Tensor = torch_npu.npu_format_cast(whole, code)
    finally:
        torch_npu.npu.config.allow_internal_format = False
    return cast
