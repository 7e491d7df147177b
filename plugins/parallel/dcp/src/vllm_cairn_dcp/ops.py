"""The portable definition of merging attention."""

from torch import Tensor

from vllm_cairn.kernels import Operation

__all__ = ["merge_attention"]


@Operation
def merge_attention(results: Tensor, lses: Tensor) -> Tensor:
    """Attention over all keys, from that over each part of them: [parts, tokens, heads, width].

    `lses` is fp32 and finite, with the log of each softmax's denominator.
    """
    return (results * lses.softmax(0)[..., None]).sum(0).to(results.dtype)
