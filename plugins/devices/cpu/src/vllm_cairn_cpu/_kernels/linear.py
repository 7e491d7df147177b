"""Linear layers and embedding."""

import torch

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels._panels import (
    by_rows,
    can_pack,
    check_embed,
    check_linear,
    is_packed,
    pack,
    product,
)
from vllm_cairn_cpu._native import DTYPES, Library


def kernels(library: Library) -> list[Kernel]:
    def linear(
        x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        check_linear(x, weight, bias, dtype)
        rows = by_rows(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()
        out = torch.empty((*x.shape[:-1], weight.rows), dtype=dtype)
        library.launch("linear", *product(rows, weight, bias, out, weight.rows), rows.shape[0])
        return out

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
        Kernel("linear", "cpu", linear, is_packed),
        Kernel("embed", "cpu", embed, is_packed),
    ]
