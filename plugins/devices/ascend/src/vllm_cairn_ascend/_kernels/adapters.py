"""LoRA for experts, as two grouped products over all slots."""

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels.experts import MOST_GROUPS, WIDEST, grouped_product


def _add(x: Tensor, down: Tensor, up: Tensor, places: Tensor, counts: Tensor, out: Tensor) -> None:
    experts, slots, rank, _ = down.shape
    # The operator takes the matrices transposed too.
    narrow = grouped_product(x, down.flatten(1, 2).mT, counts).view(-1, slots, rank)
    numbers = places.float()[:, None]
    own = numbers - ((numbers.clamp(min=0) + 0.5) / slots).floor() * slots
    other = own != torch.arange(slots, dtype=own.dtype, device=own.device)
    narrow = narrow.masked_fill(other[..., None], 0).flatten(1)
    out += grouped_product(narrow, up.view(experts, slots * rank, -1), counts)


def _takes(x: Tensor, down: Tensor, up: Tensor, *_: Tensor) -> bool:
    widest = max(down.shape[1] * down.shape[2], down.shape[3], up.shape[3])
    return 1 < len(down) <= MOST_GROUPS and widest <= WIDEST and len(x) > 0


KERNELS = [Kernel("vllm_cairn_lora.ops:add_low_rank_by_expert", "ascend", _add, _takes)]
