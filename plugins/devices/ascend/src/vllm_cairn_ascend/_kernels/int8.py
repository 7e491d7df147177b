"""W8A8: quantizing the inputs, and the quantized products."""

import math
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
    after_norm: tuple[Tensor, Tensor] | None = attrs.field(metadata=SHARED)


def kernels(nz: bool, mixers: Mixers) -> list[Kernel]:
    return [
        Kernel("vllm_cairn_w8a8.ops:pack_int8", "ascend", partial(_pack, nz, mixers), _takes),
        product_kernel("vllm_cairn_w8a8.ops:int8_linear", _linear, to_dtype),
        product_kernel("vllm_cairn_w8a8.ops:int8_grouped_linear", _grouped, to_grouped),
        product_kernel("vllm_cairn_w8a8.ops:int8_embed", _embed, to_dtype),
        Kernel("vllm_cairn_w8a8.ops:round_norm", "ascend", _round_norm, _takes_norm),
        Kernel("vllm_cairn_w8a8.ops:round_gate", "ascend", _round_gate, _takes_gate),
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
    static = (None, None) if weight.input_scale is None else (_static(weight), _after_norm(weight))
    if matrices.dim() == 3:  # The grouped product has no fp32 scales for a bf16 output.
        scales = scales.bfloat16() if weight.dtype is torch.bfloat16 else scales
    packed = _Packed(matrices, mixers(weight), *static)
    return attrs.evolve(weight, codes=packed, scales=scales, format=FORMAT)


def _static(weight: Any, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """In `dtype`, or else in fp32 and int32."""
    each = partial(weight.scales.new_full, (weight.columns,))
    scales = each(weight.input_scale, dtype=dtype or torch.float32)
    return scales, each(weight.input_offset, dtype=dtype or torch.int32)


def _rounded(x: Any, weight: Any) -> tuple[Tensor, Tensor | None]:
    """The codes and each token's scale, unless a kernel has made them already."""
    packed = weight.codes
    if isinstance(x, tuple):
        return x
    rows, own = mixed(x.reshape(-1, weight.columns).to(weight.dtype), packed.mixer), None
    if packed.static:
        codes = torch_npu.npu_quantize(rows, *packed.static, torch.qint8)
    else:
        codes, own = torch_npu.npu_dynamic_quant(rows)
    return codes.view(x.shape), own


def _linear(x: Any, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    codes, own = _rounded(x, weight)
    factors = codes.view(-1, weight.columns), weight.codes.matrices, weight.scales
    multiply = partial(torch_npu.npu_quant_matmul, *factors, output_dtype=weight.dtype)
    if own is None:  # The operator takes one bias, so a float one is added afterwards.
        out = multiply(bias=weight.offsets)
        out = out if bias is None else out + bias
    else:
        out = multiply(pertoken_scale=own.view(-1), bias=bias)
    result: Tensor = out.view(*codes.shape[:-1], weight.rows).to(dtype)
    return result


def _grouped(x: Any, weight: Any, counts: Tensor) -> Tensor:
    codes, own = _rounded(x, weight)
    scaling = {"scale": [weight.scales], "per_token_scale": [own], "output_dtype": weight.dtype}
    return grouped_product(codes, weight.codes.matrices, counts, **scaling)


def _round_norm(
    x: Tensor, residual: Tensor, scale: Tensor, epsilon: float, weight: Any
) -> tuple[Any, Tensor]:
    if weight.input_scale is None:
        codes, _, total, own, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, scale, epsilon=epsilon, output_mask=[True, False]
        )
        return (codes, own), total
    static = weight.codes.after_norm if weight.format == FORMAT else _after_norm(weight)
    codes, _, total = torch_npu.npu_add_rms_norm_quant(x, residual, scale, *static, epsilon=epsilon)
    return (codes, None), total


def _after_norm(weight: Any) -> tuple[Tensor, Tensor]:
    return _static(weight, torch.bfloat16 if weight.dtype is torch.bfloat16 else None)


def _takes_norm(x: Tensor, residual: Any, scale: Any, _: float, weight: Any) -> bool:
    if residual is None or scale is None or weight.mixing > 1 or scale.shape != x.shape[-1:]:
        return False
    # For bf16 inputs the operator has the fixed scale in bf16 too, which has 8 significant bits.
    is_exact = math.frexp(weight.input_scale or 1)[0] * 256 % 1 == 0 or x.dtype is torch.float16
    return is_exact and x.dim() > 1 and x.dtype in HALVES and x.dtype is scale.dtype


def _round_gate(x: Tensor, weight: Any, counts: Tensor | None) -> Any:
    return tuple(torch_npu.npu_dequant_swiglu_quant(x, activate_left=True, quant_mode=1))


def _takes_gate(x: Tensor, weight: Any, counts: Tensor | None) -> bool:
    is_plain = weight.mixing == 1 and weight.input_scale is None
    return is_plain and x.dim() == 2 and x.dtype in HALVES


def _embed(tokens: Tensor, weight: Any) -> Tensor:
    table = weight.codes.matrices.T  # Contiguous again, so the lookup copies none of the rest.
    rows = table[tokens] * weight.scales[tokens].unsqueeze(-1)
    return mixed(rows.to(weight.dtype), weight.codes.mixer)
