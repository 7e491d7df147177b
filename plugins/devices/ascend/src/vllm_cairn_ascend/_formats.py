"""Changing the layout of a tensor's storage."""

import torch
import torch_npu

ND, NZ = 2, 29


def in_format(tensor: torch.Tensor, code: int) -> torch.Tensor:
    """A copy of the plain `tensor`, in one of the card's own formats."""
    # The cast rearranges the whole storage by the shape that it was made with, so no view will do.
    whole = tensor.clone(memory_format=torch.contiguous_format)
    # Only for the cast. While this is on, convolutions are compiled as they are called.
    torch_npu.npu.config.allow_internal_format = True
    try:
        cast: torch.Tensor = torch_npu.npu_format_cast(whole, code)
    finally:
        torch_npu.npu.config.allow_internal_format = False
    return cast
