"""The portable definition of attention sinks."""

from torch import Tensor

from vllm_cairn.kernels import Operation

__all__ = ["add_sinks"]


@Operation
def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """Shrink attention's results in place, as if each softmax had had its head's sink as a score.

    `out` is [tokens, heads, width]. `lse` is fp32, with the log of each softmax's denominator, and
    anything for padding, whose `out` stays finite.
    """
    shares = (lse - sinks).sigmoid().nan_to_num(0.0)
    out.copy_(out * shares[..., None])
