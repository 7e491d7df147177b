"""Linear layers and embedding."""

from functools import partial

import torch

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels._panels import can_pack, check_embed, is_packed, linear, pack
from vllm_cairn_cpu._native import DTYPES, Library


def kernels(library: Library) -> list[Kernel]:
    def embed(tokens: torch.Tensor, weight: Weight) -> torch.Tensor:
        check_embed(tokens, weight)
        out = torch.empty((*tokens.shape, weight.columns), dtype=weight.dtype)
        library.launch(
            "embed",
            *(tokens.long().contiguous(), weight.data, DTYPES[weight.data.dtype]),
            *(out, DTYPES[weight.dtype]),
            *(tokens.numel(), weight.rows, weight.columns),
        )
        return out

    return [
        Kernel("pack_weight", "cpu", lambda matrix, _: pack(matrix, library.lanes), can_pack),
        Kernel("linear", "cpu", partial(linear, library), is_packed),
        Kernel("embed", "cpu", embed, is_packed),
    ]
