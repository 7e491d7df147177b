"""W8A8: quantizing the inputs, and the quantized products."""

from functools import partial
from typing import Any

import attrs
import torch
import torch_npu
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels._nz import HALVES, suits_nz, to_nz
from vllm_cairn_ascend._kernels._quantized import (
    FORMAT,
    SHARED,
    Mixers,
    mixed,
    product_kernel,
    to_dtype,
    to_grouped,
)
from vllm_cairn_ascend._kernels.experts import MOST_GROUPS, WIDEST, grouped_product


@attrs.frozen
class _Packed:
    matrices: Tensor  # [inputs, outputs], or a stack of them.
    mixer: Tensor | None = attrs.field(metadata=SHARED)
    # The scale and the offset of each input.
    static: tuple[Tensor, Tensor] | None = attrs.field(metadata=SHARED)


def kernels(nz: bool, mixers: Mixers) -> list[Kernel]:
    return [
        Kernel("vllm_cairn_w8a8.ops:pack_int8", "ascend", partial(_pack, nz, mixers), _takes),
        product_kernel("vllm_cairn_w8a8.ops:int8_linear", _linear, to_dtype),
        product_kernel("vllm_cairn_w8a8.ops:int8_grouped_linear", _grouped, to_grouped),
        product_kernel("vllm_cairn_w8a8.ops:int8_embed", _embed, to_dtype),
    ]


def _takes(weight: Any, embeds: bool) -> bool:
    stacked = weight.codes.dim() == 3
    fits = not stacked or (1 < len(weight.codes) <= MOST_GROUPS and weight.rows <= WIDEST)
    return bool(fits and weight.columns <= WIDEST and weight.dtype in HALVES)


def _pack(nz: bool, mixers: Mixers, weight: Any, embeds: bool) -> Any:
    matrices, scales = weight.codes.mT, weight.scales
    # A table's rows are looked up, and a long vocabulary cannot be the last dimension in memory.
    if not embeds and weight.rows <= WIDEST:
        matrices = to_nz(matrices) if nz and suits_nz(matrices) else matrices.contiguous()
    static = None
    if weight.input_scale is not None:
        each = partial(scales.new_full, (weight.columns,))
        static = each(weight.input_scale), each(weight.input_offset, dtype=torch.int32)
    if matrices.dim() == 3:  # The grouped product has no fp32 scales for a bf16 output.
        scales = scales.bfloat16() if weight.dtype is torch.bfloat16 else scales
    packed = _Packed(matrices, mixers(weight), static)
    return attrs.evolve(weight, codes=packed, scales=scales, format=FORMAT)


def _linear(x: Tensor, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    packed = weight.codes
    rows = mixed(x.reshape(-1, weight.columns).to(weight.dtype), packed.mixer)
    multiply = partial(torch_npu.npu_quant_matmul, output_dtype=weight.dtype)
    if packed.static:  # The operator takes one bias, so a float one is added afterwards.
        codes = torch_npu.npu_quantize(rows, *packed.static, torch.qint8)
        out = multiply(codes, packed.matrices, weight.scales, bias=weight.offsets)
        out = out if bias is None else out + bias
    else:
        codes, own = torch_npu.npu_dynamic_quant(rows)
        out = multiply(codes, packed.matrices, weight.scales, pertoken_scale=own, bias=bias)
    result: Tensor = out.view(*x.shape[:-1], weight.rows).to(dtype)
    return result


def _grouped(x: Tensor, weight: Any, counts: Tensor) -> Tensor:
    codes, own = torch_npu.npu_dynamic_quant(mixed(x, weight.codes.mixer))
    scaling = {"scale": [weight.scales], "per_token_scale": [own], "output_dtype": x.dtype}
    return grouped_product(codes, weight.codes.matrices, counts, **scaling)


def _embed(tokens: Tensor, weight: Any) -> Tensor:
    table = weight.codes.matrices.T  # Contiguous again, so the lookup copies none of the rest.
    rows = table[tokens] * weight.scales[tokens].unsqueeze(-1)
    return mixed(rows.to(weight.dtype), weight.codes.mixer)
