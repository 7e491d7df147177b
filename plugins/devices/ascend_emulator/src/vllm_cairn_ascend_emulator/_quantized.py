"""The operators for int8 activations, from Huawei's documentation."""

import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._narrow_weights import dense_a8w4
from vllm_cairn_ascend_emulator._operators import (
    FLOATS,
    HALVES,
    operator,
    require,
    rms_norm,
    swiglu,
)

# By the output's dtype and whether tokens have scales: the dtypes of the scale, and of the bias.
_PRODUCTS = {
    (torch.float16, False): ({torch.float32}, {torch.int32}),
    (torch.float16, True): ({torch.float32}, {torch.int32, torch.float16, torch.float32}),
    **dict.fromkeys(
        [(torch.bfloat16, False), (torch.bfloat16, True)],
        ({torch.float32, torch.bfloat16}, {torch.int32, torch.bfloat16, torch.float32}),
    ),
}


@operator("npu_dynamic_quant(Tensor input) -> (Tensor, Tensor)")
def dynamic_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    require(x.dim() > 1 and x.dtype in HALVES, "the input must be fp16 or bf16, of rank 2 or more")
    return _by_token(x)


def _by_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().max(-1).values / 127
    y = (x.float() / scale[..., None]).nan_to_num(0).round()
    return y.to(torch.int8).contiguous(), scale


@operator(
    "npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, ScalarType dtype) -> Tensor"
)
def quantize(x: Tensor, scales: Tensor, zero_points: Tensor, dtype: torch.dtype) -> Tensor:
    require(x.dim() == 2 and x.dtype in FLOATS, "only a float matrix is emulated")
    require(dtype is torch.qint8, "only qint8 is emulated")
    require(scales.dtype in (torch.float32, torch.bfloat16), "scales must be fp32 or bf16")
    legal = torch.int8, torch.uint8, torch.int32, torch.bfloat16
    require(zero_points.dtype in legal, "zero_points must be integers or bf16")
    kinds = {x.dtype, scales.dtype, zero_points.dtype}
    if torch.bfloat16 in (scales.dtype, zero_points.dtype):  # ops-nn, aclnn_quantize.cpp
        require(len(kinds) == 1, "with a bf16 scale or zero point, all three must be bf16")
    require(scales.shape == zero_points.shape == x.shape[1:], "each channel needs its own values")
    y = x.float() / scales + zero_points
    return y.nan_to_num(0).round().clip(-128, 127).to(torch.int8).contiguous()


def _added_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require(x1.dtype in HALVES and x1.dtype is x2.dtype is gamma.dtype, "all must be fp16 or bf16")
    require(x1.shape == x2.shape and x1.numel(), "x1 and x2 must be alike, and not empty")
    total = x1.float() + x2.float()
    return rms_norm(total, gamma.float(), epsilon)[0], total.to(x1.dtype).contiguous()


@operator(
    "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, float epsilon=1e-06,"
    " bool[2]? output_mask=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6, output_mask: object = None
) -> tuple[Tensor, ...]:
    require(output_mask == [True, False], "only the first of the two results is emulated")
    require(2 <= x1.dim() <= 8, "the inputs must have 2 to 8 dimensions")
    normed, total = _added_norm(x1, x2, gamma, epsilon)
    y, scale = _by_token(normed)
    return y, y.new_empty(0), total, scale, scale.new_empty(0)


@operator(
    "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1,"
    " Tensor? zero_points1, *, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, scales: Tensor, zeros: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    kinds = (torch.float32, torch.int32) if x1.dtype is torch.float16 else (x1.dtype,) * 2
    require((scales.dtype, zeros.dtype) == kinds, "fp16 takes fp32 and int32, and bf16 only bf16")
    require(scales.shape == zeros.shape == gamma.shape, "each channel needs its own values")
    normed, total = _added_norm(x1, x2, gamma, epsilon)
    y = (normed / scales + zeros).nan_to_num(0).round().clip(-128, 127).to(torch.int8)
    return y, torch.full_like(y, 127), total  # Without second scales, the second holds nothing.


@operator(
    "npu_dequant_swiglu_quant(Tensor x, *, bool activate_left=False, int quant_mode=0)"
    " -> (Tensor, Tensor)"
)
def dequant_swiglu_quant(
    x: Tensor, activate_left: bool = False, quant_mode: int = 0
) -> tuple[Tensor, Tensor]:
    require(x.dim() == 2 and x.dtype in HALVES, "only a matrix of fp16 or bf16 is emulated")
    require(activate_left and quant_mode == 1, "only a left gate and dynamic scales are emulated")
    return _by_token(swiglu(x.float()))


@operator(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,"
    " Tensor? pertoken_scale=None, Tensor? bias=None, ScalarType? output_dtype=None,"
    " int[]? group_sizes=None) -> Tensor"
)
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype = torch.int8,
    group_sizes: list[int] | None = None,
) -> Tensor:
    require(x1.dtype is torch.int8, "x1 must be int8")
    require(x1.dim() == x2.dim() == 2 and x1.shape[1] == len(x2), "they must be [M,K] and [K,N]")
    require(x1.numel() and x2.numel(), "neither may be empty")
    require(x2.is_contiguous() or x2.T.is_contiguous(), "x2 must be contiguous or transposed")
    require(max(x1.shape[1], *x2.stride()) < 65536, "the last dimensions must be below 65536")
    require(output_dtype in HALVES, "only fp16 and bf16 outputs are emulated")
    if x2.dtype is not torch.int8:
        require(bias is None, "A8W4 takes no bias")
        return dense_a8w4(x1, x2, scale, offset, pertoken_scale, group_sizes).to(output_dtype)
    require(offset is None and not group_sizes, "offset and group_sizes are emulated for A8W4")
    scale_dtypes, bias_dtypes = _PRODUCTS[output_dtype, pertoken_scale is not None]
    require(scale.dtype in scale_dtypes, "the scale's dtype does not go with the output's")
    require(scale.shape in ((1,), x2.shape[1:]), "the scale must be [1] or [N]")
    y = x1.double() @ x2.double()
    if bias is not None:
        require(bias.dtype in bias_dtypes, "the bias's dtype does not go with the output's")
        require(bias.shape == x2.shape[1:], "the bias must be [N]")
    # That an integer bias is added before scaling, and a float one after, is CANN's formula.
    if bias is not None and not bias.is_floating_point():
        y += bias
    y *= scale
    if pertoken_scale is not None:
        fits = pertoken_scale.dtype is torch.float32 and pertoken_scale.shape == x1.shape[:1]
        require(fits, "pertoken_scale must be fp32 [M]")
        y *= pertoken_scale[:, None]
    if bias is not None and bias.is_floating_point():
        y += bias
    return y.to(output_dtype)
