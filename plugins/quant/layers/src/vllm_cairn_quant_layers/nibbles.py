"""Four-bit codes, two to a byte with the even column in the low half, and values by group."""

import torch
from torch import Tensor

__all__ = ["by_column", "packed", "unpacked"]


def packed(codes: Tensor) -> Tensor:
    """Whole numbers from 0 to 15, as uint8 of half the width."""
    codes = codes.to(torch.uint8)
    return codes[..., ::2] + codes[..., 1::2] * 16


def unpacked(codes: Tensor) -> Tensor:
    """The inverse of `packed`, as fp32. It does not shift, which Ascend does on a slower unit."""
    both = codes.float()
    high = (both / 16).floor()
    return torch.stack([both - 16 * high, high], -1).flatten(-2)


def by_column(values: Tensor, group: int, columns: int) -> Tensor:
    """One of `values` for each run of `group` columns, repeated for each column of its run."""
    return values[..., None].expand(*values.shape, group).flatten(-2)[..., :columns]
