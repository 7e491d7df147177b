"""The operators for int8 activations, from Huawei's documentation."""

import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._narrow_weights import dense_a8w4
from vllm_cairn_ascend_emulator._operators import FLOATS, HALVES, operator, require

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
