"""The operators for latent attention's projections, from Huawei's documentation."""

import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._operators import FLOATS, operator, require, rms_norm


@operator(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, int[]? perm_x1=None,"
    " int[]? perm_x2=None, int[]? perm_y=None) -> Tensor"
)
def transpose_batchmatmul(
    x: Tensor, weight: Tensor, perm_x1: list[int], perm_x2: list[int], perm_y: list[int]
) -> Tensor:
    require(x.dim() == weight.dim() == 3, "both must have three dimensions")
    require(x.dtype in FLOATS and weight.dtype is x.dtype, "both must have one float dtype")
    require(perm_x1 in ([0, 1, 2], [1, 0, 2]), "perm_x1 must be [0,1,2] or [1,0,2]")
    require((perm_x2, perm_y) == ([0, 1, 2], [1, 0, 2]), "perm_x2 is [0,1,2], and perm_y [1,0,2]")
    batch, inner, outer = weight.shape
    require(inner % 16 == outer % 16 == 0, "K and N must be multiples of 16")
    require(inner * (batch if perm_x1[0] else 1) < 65536, "a row of the input is too long")
    product = x.permute(perm_x1).float() @ weight.float()
    return product.permute(perm_y).to(x.dtype).contiguous()


@operator(
    "npu_mla_prolog_v3(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,"
    " Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin,"
    " Tensor rope_cos, Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? cache_index=None,"
    " float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode='PA_BSND')"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def mla_prolog(
    *inputs: Tensor,
    cache_index: Tensor,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
) -> tuple[Tensor, ...]:
    x, dq, uq_qr, uk, dkv_kr, gamma_cq, gamma_ckv, sin, cos, kv_cache, kr_cache = inputs
    require(all(each.dtype is torch.bfloat16 for each in inputs), "only bf16 is emulated")
    require(all(each.is_contiguous() for each in inputs), "all must be contiguous")
    require(cache_mode == "PA_BSND" and x.dim() == 2, "only PA_BSND with [T,He] is emulated")
    (tokens, hidden), heads, page = x.shape, len(uk), kv_cache.shape[:2]
    require(hidden in (6144, 7168, 7680), "He must be 6144, 7168 or 7680")
    require(heads in (1, 2, 4, 8, 16, 32, 64, 128), "N must be a power of two, up to 128")
    require(page[1] in (16, 128), "a block must have 16 or 128 tokens")
    shapes = [(hidden, 1536), (1536, heads * 192), (heads, 128, 512), (hidden, 576), (1536,)]
    shapes += [(512,), (tokens, 64), (tokens, 64), (*page, 1, 512), (*page, 1, 64)]
    require([each.shape for each in inputs[1:]] == shapes, f"the shapes must be {shapes}")
    require(cache_index.dtype is torch.int64, "cache_index must be int64")
    require(cache_index.shape == (tokens,), "cache_index must be [T]")
    require(((cache_index >= 0) & (cache_index < page.numel())).all(), "a slot is out of range")

    def product(left: Tensor, right: Tensor) -> Tensor:
        return (left.float() @ right.float()).bfloat16()

    def rope(vectors: Tensor) -> Tensor:
        """As npu_interleave_rope: neighbours are pairs, and come out half a vector apart."""
        even, odd = vectors[..., 0::2].float(), vectors[..., 1::2].float()
        turned = (
            torch.cat([even, odd], -1) * cos[:, None] + torch.cat([-odd, even], -1) * sin[:, None]
        )
        return turned.bfloat16()

    cq = rms_norm(product(x, dq), gamma_cq, rmsnorm_epsilon_cq)[0]
    qc, qr = product(cq, uq_qr).view(tokens, heads, 192).split([128, 64], -1)
    ckv, kr = product(x, dkv_kr)[:, None].split([512, 64], -1)
    kv_cache.flatten(0, 1)[cache_index] = rms_norm(ckv, gamma_ckv, rmsnorm_epsilon_ckv)[0]
    kr_cache.flatten(0, 1)[cache_index] = rope(kr)
    query = product(qc.transpose(0, 1), uk).transpose(0, 1).contiguous()
    # These are for quantization. By CANN's release, they are empty or hold one meaningless value.
    kinds = torch.float32, x.dtype, torch.float32
    unused = (x.new_full((1,), torch.nan, dtype=kind) for kind in kinds)
    return query, rope(qr), *unused
