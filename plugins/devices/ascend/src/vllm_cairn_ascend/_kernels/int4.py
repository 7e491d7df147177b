"""W4A8: the products of int8 and int4 where they take the shape, or else the weight-only ones."""

from functools import partial
from typing import Any

import attrs
import torch
import torch_npu
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import _quantized, weight_only
from vllm_cairn_ascend._kernels._by_input import BYTES_AT_ONCE, by_group, signed_nibbles
from vllm_cairn_ascend._kernels._quantized import mixed, product_kernel, to_dtype, to_grouped
from vllm_cairn_ascend._kernels.experts import grouped_product

_GROUP = 256
_DEEPEST_MATRIX, _DEEPEST_STACK = 29575, 18432


@attrs.frozen
class _Integers:
    """A matrix or a stack. Like `_Floats`, it is called with int8 inputs and their scales."""

    codes: Tensor
    scales: Tensor  # The bits of fp32, in int64.
    # The operators split an input into two int4, and take 8 from the lower. This restores that.
    excess: Tensor
    dtype: torch.dtype

    def __call__(self, x: Tensor, own: Tensor, counts: Tensor | None = None) -> Tensor:
        if counts is None:
            scaling: Any = {"pertoken_scale": own[:, None], "group_sizes": [0, 0, _GROUP]}
            product: Tensor = torch_npu.npu_quant_matmul(
                x, self.codes, self.scales, offset=self.excess, output_dtype=self.dtype, **scaling
            )
            return product
        scaling = {"scale": [self.scales], "bias": [self.excess], "per_token_scale": [own]}
        # If the operator expects more rows for an expert, it first expands the stack to int8.
        if len(x) // len(counts) > (most := self.scales.shape[-1] // 5):
            scaling["tuning_config"] = [most]
        return grouped_product(x, self.codes, counts, output_dtype=self.dtype, **scaling)


@attrs.frozen
class _Floats:
    weights: Any  # A weight-only `Matrix` or `Stack`.

    def __call__(self, x: Tensor, own: Tensor, *counts: Tensor) -> Tensor:
        product: Tensor = self.weights((x * own[:, None]).to(self.weights.scales.dtype), *counts)
        return product


@attrs.frozen
class _Packed:
    parts: list[_Integers | _Floats]
    mixer: Tensor | None = attrs.field(metadata=_quantized.SHARED)


def kernels(mixers: _quantized.Mixers, zeros: weight_only.Zeros) -> list[Kernel]:
    pack, takes = partial(_pack, mixers, zeros), partial(weight_only.fits, bits=4)
    return [
        Kernel("vllm_cairn_w4a8.ops:pack_int4", "ascend", pack, takes),
        product_kernel("vllm_cairn_w4a8.ops:int4_linear", _linear, to_dtype),
        product_kernel("vllm_cairn_w4a8.ops:int4_grouped_linear", _grouped, to_grouped),
    ]


def _pack(mixers: _quantized.Mixers, zeros: weight_only.Zeros, weight: Any) -> Any:
    parts: list[_Integers | _Floats]
    group, each = _operators_group(weight), weight_only.parts_of(weight)
    if group:
        parts = [_integers(weight, rows, group) for rows in each]
    elif weight.codes.dim() == 3:
        parts = [_Floats(weight_only.stack_of(zeros, weight, 4))]
    else:
        parts = [_Floats(weight_only.matrix_of(weight, rows, 4)) for rows in each]
    packed = _Packed(parts, mixers(weight))
    return attrs.evolve(weight, codes=packed, scales=None, format=_quantized.FORMAT)


def _operators_group(weight: Any) -> int | None:
    """The group with which an operator for int8 inputs takes the weight, if one does."""
    columns, stacked = int(weight.columns), weight.codes.dim() == 3
    if columns > (_DEEPEST_STACK if stacked else _DEEPEST_MATRIX):
        return None
    if stacked and weight.group >= columns:
        return None if columns % 64 else columns
    return None if columns % _GROUP or min(weight.group, columns) % _GROUP else _GROUP


def _integers(weight: Any, rows: slice, group: int) -> _Integers:
    codes, scales = weight.codes[..., rows, :], weight.scales[..., rows, :]
    repeated = scales[..., None].expand(*scales.shape, min(weight.group, weight.columns) // group)
    scales = repeated.flatten(-2)[..., : weight.columns // group]
    pieces = codes.reshape(-1, group // 2).split(BYTES_AT_ONCE // (4 * group))
    # A byte is 16 times its upper nibble, and its lower.
    sums = torch.cat([(each - 15 * (each // 16)).float().sum(-1) for each in pieces]) - 8 * group
    excess = by_group(8 * (sums.view(scales.shape) * scales).sum(-1, keepdim=True)).squeeze(-2)
    bits = by_group(scales).view(torch.int32)
    wide = torch.stack([bits, torch.zeros_like(bits)], -1).view(torch.int64).squeeze(-1)
    return _Integers(signed_nibbles(codes, 4, weight.columns), wide, excess, weight.dtype)


def _rounded(x: Any, weight: Any) -> tuple[Tensor, Tensor]:
    """The codes and each token's scale, unless a kernel has made them already."""
    if isinstance(x, tuple):
        return x
    rows = mixed(x.reshape(-1, weight.columns).to(weight.dtype), weight.codes.mixer)
    codes, own = torch_npu.npu_dynamic_quant(rows)
    return codes.view(x.shape), own


def _linear(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    (codes, own), (*others, last) = _rounded(x, weight), weight.codes.parts
    rows, own = codes.view(-1, weight.columns), own.view(-1)
    # The operators may overwrite their input.
    parts = [*(part(rows.clone(), own) for part in others), last(rows, own)]
    return weight_only.joined(parts, _like(x, weight), weight.rows, bias)


def _grouped(x: Any, weight: Any, counts: Tensor) -> Tensor:
    product = weight.codes.parts[0](*_rounded(x, weight), counts)
    return weight_only.joined([product], _like(x, weight), weight.rows, None)


def _like(x: Any, weight: Any) -> Tensor:
    """A tensor of the form that the floats had."""
    if isinstance(x, Tensor):
        return x
    return torch.empty(*x[0].shape[:-1], 0, dtype=weight.dtype, device="meta")
