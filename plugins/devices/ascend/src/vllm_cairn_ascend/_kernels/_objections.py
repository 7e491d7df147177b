"""The flags that keep a call from a kernel, as `Kernel.objection` words them."""

import torch

from vllm_cairn_ascend._blocks import BLOCK

_HALVES = torch.bfloat16, torch.float16


def to_dtype(dtype: torch.dtype, *taken: torch.dtype) -> str | None:
    """Unless it is among those `taken`, which are by default both of 16 bits."""
    if dtype in (taken := taken or _HALVES):
        return None
    given, *wanted = (str(each).removeprefix("torch.") for each in (dtype, *taken))
    return f"the model runs in {given}, and the kernel needs --dtype {' or '.join(wanted)}"


def to_experts(held: int) -> str | None:
    if held > 1:
        return None
    return "this card holds one expert, and the kernel needs two, so lower --data-parallel-size"


def to_block_size(size: int) -> str | None:
    if size % BLOCK == 0:
        return None
    return f"blocks hold {size} tokens, and the kernel needs --block-size {BLOCK}, or a multiple"
