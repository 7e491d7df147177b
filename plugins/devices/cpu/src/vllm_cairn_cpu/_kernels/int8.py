"""W8A8: linear layers, experts and embedding."""

from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels import _panels
from vllm_cairn_cpu._native import DTYPES, Field, Library
from vllm_cairn_cpu._signature import Signature

_MOST_COLUMNS = 65536  # With more, a sum could leave 32 bits.

_PLAIN = Signature(
    codes="i8[... rows columns]/",
    rows="rows",
    columns="columns",
    mixing="mixing",
    where=lambda n: (
        n.dimensions <= 3 and n.columns <= _MOST_COLUMNS and _panels.INT8_DEPTH % n.mixing == 0
    ),
)
_SCALING = Signature(scales="f32[... rows]", offsets="i32?[... rows]", rows="rows")


def kernels(library: Library) -> list[Kernel]:
    def pack(weight: Any, embeds: bool) -> Any:
        panels = _panels.pack_int8(weight.codes, library.lanes)
        return attrs.evolve(weight, codes=panels, format=_panels.FORMAT)

    def linear(x: Tensor, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _panels.linear(library, x, _checked(weight), bias, dtype, _scaling(weight))

    def grouped(x: Tensor, weight: Any, counts: Tensor) -> Tensor:
        return _panels.grouped_linear(library, x, _checked(weight), counts, _scaling(weight))

    def embed(tokens: Tensor, weight: Any) -> Tensor:
        _panels.check_embed(tokens, _checked(weight))
        out = torch.empty((*tokens.shape, weight.columns), dtype=weight.dtype)
        library.launch(
            "int8_embed",
            *(tokens.long().contiguous(), weight.codes, *_scaling(weight)),
            *(out, DTYPES[weight.dtype], tokens.numel(), weight.rows, weight.columns),
        )
        return out

    return [
        Kernel("vllm_cairn_w8a8.ops:pack_int8", "cpu", pack, _can_pack),
        Kernel("vllm_cairn_w8a8.ops:int8_linear", "cpu", linear, _panels.is_packed),
        Kernel("vllm_cairn_w8a8.ops:int8_grouped_linear", "cpu", grouped, _panels.is_packed),
        Kernel("vllm_cairn_w8a8.ops:int8_embed", "cpu", embed, _panels.is_packed),
    ]


def _can_pack(weight: Any, embeds: bool) -> bool:
    fits = _PLAIN.fits(weight.codes, weight.rows, weight.columns, weight.mixing)
    return fits and weight.codes.numel() > 0


def _scaling(weight: Any) -> tuple[Field, ...]:
    inputs = float(weight.input_scale or 0), float(weight.input_offset)
    return weight.scales, weight.offsets, weight.mixing, *inputs


def _checked(weight: Any) -> Weight:
    """Its panels. The scales are checked at each use, because they can be replaced."""
    panels = Weight(weight.codes, weight.rows, weight.columns, weight.dtype, _panels.INT8)
    _SCALING.require(weight.scales, weight.offsets, weight.rows)
    if weight.scales.numel() != _panels.matrices_in(panels) * weight.rows:
        raise ValueError("An int8 weight must have one scale for each row of each matrix.")
    return panels
