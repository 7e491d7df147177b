"""The portable definition of adding each token's own adapter."""

import torch
from torch import Tensor

from vllm_cairn.kernels import Composite, Operation

__all__ = ["add_low_rank", "add_low_rank_by_expert"]


@Operation
def add_low_rank(x: Tensor, down: Tensor, up: Tensor, slots: Tensor, out: Tensor) -> None:
    """Add `x[t] @ down[slots[t]].T @ up[slots[t]]` to `out[t]`, unless the int32 slot is -1.

    `down` is [slots, rank, inputs] and `up` is [slots, rank, outputs]. Both are finite.
    """
    # All slots at once: two plain products, which any device can capture.
    narrow = (x @ down.flatten(0, 1).T).unflatten(1, down.shape[:2])
    other = slots[:, None] != torch.arange(len(down), dtype=slots.dtype, device=slots.device)
    out += narrow.masked_fill(other[..., None], 0).flatten(1) @ up.flatten(0, 1)


@Composite
def add_low_rank_by_expert(
    x: Tensor, down: Tensor, up: Tensor, places: Tensor, counts: Tensor, out: Tensor
) -> None:
    """The same for rows that are sorted by expert, with [experts, slots, rank, ...] matrices.

    A row's place is `expert * slots + slot`, or -1. Any rows beyond the int64 `counts` get junk.
    """
    add_low_rank(x, down.flatten(0, 1), up.flatten(0, 1), places, out)
