"""The portable definition of merging attention."""

from torch import Tensor

from vllm_cairn.kernels import Operation


@Operation
def merge_attention(results: Tensor, masses: Tensor) -> Tensor:
    """Attention over all keys, from that over each part of them: [parts, tokens, heads, width].

    `masses` is fp32 and finite, with the log of each softmax's denominator.
    """
    return (results * masses.softmax(0)[..., None]).sum(0).to(results.dtype)
