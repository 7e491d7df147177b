"""W8A8: linear layers, experts and embedding."""

from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels import _panels
from vllm_cairn_cpu._native import DTYPES, Field, Library

_MOST_COLUMNS = 65536  # With more, a sum could leave 32 bits.


def kernels(library: Library) -> list[Kernel]:
    def pack(weight: Any, embeds: bool) -> Any:
        panels = _panels.pack_int8(weight.codes, library.lanes)
        return attrs.evolve(weight, codes=panels, format=_panels.FORMAT)

    def linear(x: Tensor, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()
        out = torch.empty((*x.shape[:-1], weight.rows), dtype=dtype)
        library.launch("linear", *_product(rows, weight, bias, out), len(rows))
        return out

    def grouped(x: Tensor, weight: Any, counts: Tensor) -> Tensor:
        out = torch.empty(len(x), weight.rows, dtype=x.dtype)
        library.launch("grouped_linear", *_product(x, weight, None, out), counts, len(counts))
        return out

    def embed(tokens: Tensor, weight: Any) -> Tensor:
        out = torch.empty((*tokens.shape, weight.columns), dtype=weight.dtype)
        library.launch(
            "int8_embed",
            *(tokens.long().contiguous(), weight.codes, *_scaling(weight)),
            *(out, DTYPES[weight.dtype], tokens.numel(), weight.rows, weight.columns),
        )
        return out

    return [
        Kernel("pack_int8", "cpu", pack, _can_pack),
        Kernel("int8_linear", "cpu", linear, _panels.is_packed),
        Kernel("int8_grouped_linear", "cpu", grouped, _panels.is_packed),
        Kernel("int8_embed", "cpu", embed, _panels.is_packed),
    ]


def _can_pack(weight: Any, embeds: bool) -> bool:
    fits = weight.columns <= _MOST_COLUMNS and weight.mixing <= _panels.INT8_DEPTH
    return bool(fits and weight.codes.numel())


def _scaling(weight: Any) -> tuple[Field, ...]:
    inputs = float(weight.input_scale or 0), float(weight.input_offset)
    return weight.scales, weight.offsets, weight.mixing, *inputs


def _product(x: Tensor, weight: Any, bias: Tensor | None, out: Tensor) -> tuple[Field, ...]:
    panels = Weight(weight.codes, weight.rows, weight.columns, x.dtype)
    return _panels.product(_panels.by_rows(x), panels, bias, out, weight.rows, _scaling(weight))
