"""The portable definition of verifying drafts."""

from torch import Tensor

from vllm_cairn.kernels import Operation

__all__ = ["verify_drafts"]


@Operation
def verify_drafts(tokens: Tensor, places: Tensor, drawn: Tensor) -> Tensor:
    """Put each `drawn` token in its place, and return as int32 whether the draft there was it.

    The int64 `places` differ, and count through the int32 `tokens` row by row.
    """
    flat, new = tokens.view(-1), drawn.int()
    agrees = flat.index_select(0, places) == new
    flat[places] = new
    return agrees.int()
