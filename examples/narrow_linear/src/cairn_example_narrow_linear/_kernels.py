"""One kernel claims a matrix as it is packed, and the other multiplies by what that claimed."""

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight

FORMAT = "narrow"
MOST_OUTPUTS = 4


def is_narrow(matrix: Tensor, embeds: bool) -> bool:
    return len(matrix) <= MOST_OUTPUTS and matrix.dtype is torch.float32 and not embeds


def pack(matrix: Tensor, embeds: bool) -> Weight:
    return Weight(matrix.clone(), matrix.shape[0], matrix.shape[1], matrix.dtype, FORMAT)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """With the few outputs as rows, the product runs along the tokens and pads nothing."""
    product = (weight.data @ x.flatten(0, -2).float().T).T.reshape(*x.shape[:-1], weight.rows)
    return (product if bias is None else product + bias).to(dtype).contiguous()


KERNELS = [
    Kernel("pack_weight", FORMAT, pack, is_narrow, priority=1),
    Kernel("linear", FORMAT, linear, lambda x, weight, *_: weight.format == FORMAT, priority=1),
]
