"""The operators for mixtures of experts, from Huawei's documentation."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_cairn_ascend_emulator import _narrow_weights
from vllm_cairn_ascend_emulator._operators import FLOATS, HALVES, operator, require


@operator(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, int k_group=1, int group_count=1,"
    " int group_select_mode=0, int norm_type=0, float routed_scaling_factor=1.0)"
    " -> (Tensor, Tensor, Tensor)"
)
def gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    require(x.dim() == 2 and x.dtype in FLOATS, "x must be a float matrix")
    size, rest = divmod(x.shape[1], group_count)
    require(not rest and size > 2, "the groups must be equal, with more than 2 experts each")
    require(-(-size // 32) * 32 * group_count <= 2048, "at most 2048 experts, aligned by group")
    require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "k or k_group is too large")
    require({group_select_mode, norm_type} <= {0, 1}, "a mode must be 0 or 1")
    normed = x.double().sigmoid() if norm_type else x.double().softmax(1)
    biased = normed.clone()
    if bias is not None:
        require((bias.shape, bias.dtype) == (x.shape[1:], x.dtype), "bias must be as a row of x")
        biased += bias

    groups = biased.view(len(x), group_count, size)
    group_scores = groups.sort(descending=True).values[..., : 1 + group_select_mode].sum(2)
    standing = group_scores.argsort(descending=True, stable=True).argsort()
    groups[standing >= k_group] = -torch.inf
    ids = biased.argsort(descending=True, stable=True)[:, :k]
    y = normed.take_along_dim(ids, 1)
    if norm_type:
        y /= y.sum(1, keepdim=True) + 1e-20
    # Without out_flag, the last result holds nothing.
    unwritten = torch.full_like(x, torch.nan, dtype=torch.float32)
    return (y * routed_scaling_factor).to(x.dtype), ids.int().contiguous(), unwritten


@operator(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, int active_num=-1, int expert_num=-1,"
    " int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,"
    " int[2] active_expert_range=[]) -> (Tensor, Tensor, Tensor, Tensor)"
)
def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: list[int] | None = None,
) -> tuple[Tensor, ...]:
    require(x.dim() == 2 and x.dtype in FLOATS, "x must be a float matrix")
    require(expert_idx.dtype is torch.int32, "expert_idx must be int32")
    require(expert_idx.dim() == 2 and len(expert_idx) == len(x), "expert_idx must be [tokens, k]")
    require(0 < expert_num <= 10240, "expert_num must be from 1 to 10240")
    require(expert_tokens_num_flag and expert_tokens_num_type == 1, "only counts are supported")
    first, stop = active_expert_range or (0, expert_num)
    require(0 <= first < stop <= expert_num, "the active experts must be among expert_num")
    require(active_num in (-1, expert_idx.numel()), "dropping rows is not emulated")
    require(((expert_idx >= 0) & (expert_idx < expert_num)).all(), "an expert is out of range")
    is_idle = ((expert_idx < first) | (expert_idx >= stop)).flatten()
    sources = expert_idx.flatten().masked_fill(is_idle, stop).sort(stable=True).indices
    expanded = x.repeat_interleave(expert_idx.shape[1], 0)[sources]
    expanded.masked_fill_(is_idle[sources, None], torch.nan)  # Those rows are not written.
    no_scales = torch.full_like(sources, torch.nan, dtype=torch.float32)
    counts = (expert_idx.reshape(-1, 1) == torch.arange(first, stop, device=x.device)).sum(0)
    return expanded, sources.argsort().int().masked_fill(is_idle, -1), counts, no_scales


@operator(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, Tensor? group_list=None, int? split_item=0,"
    " int? group_type=None, int? group_list_type=0, int[]? tuning_config=None,"
    " ScalarType? output_dtype=None) -> Tensor[]"
)
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    group_list: Tensor,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    tuning_config: list[int] | None = None,
    output_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    single = len(x) == len(weight) == 1 and split_item in (2, 3) and group_type == 0
    require(single, "only one input, split by rows, with one weight and one output is emulated")
    rows, stack = x[0], weight[0]
    require(rows.dim() == 2 and stack.dim() == 3, "x must be [M,K], and the weight [E,K,N]")
    require(rows.shape[1] == stack.shape[1], "x and the weight differ in K")
    require(max(stack.shape[1:]) < 65536, "K and N must be below 65536")
    require(group_list.dtype is torch.int64, "group_list must be int64")
    require(group_list.shape == stack.shape[:1], "group_list needs one entry for each matrix")
    require(1 < len(stack) <= 1024, "there must be 2 to 1024 groups")
    counts = group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))
    require((counts >= 0).all() & (counts.sum() <= len(rows)), "the groups must lie within x")
    require(len(rows), "x must not be empty")
    is_int8, is_narrow = rows.dtype is torch.int8, stack.dtype is not rows.dtype
    antiquant = antiquant_scale, antiquant_offset
    require((is_narrow and not is_int8) or not any(antiquant), "antiquant is for narrow weights")
    require((is_narrow and is_int8) or not (bias or tuning_config), "only A8W4 has bias and tuning")
    if not is_int8:
        require(rows.dtype in FLOATS and not scale and not per_token_scale, "only int8 has scales")
        require(output_dtype in (None, rows.dtype), "the output must have the input's dtype")
    if is_narrow and is_int8:
        require(group_list_type == 1 and output_dtype in HALVES, "A8W4 takes counts, for 16 bits")
        scaling = scale, bias, per_token_scale, tuning_config
        product = _narrow_weights.grouped_a8w4(rows, stack, *scaling)
    elif is_narrow:
        product = _narrow_weights.grouped_weight_only(rows, stack, *antiquant)
    elif is_int8:
        product = _scaled(rows, stack, scale, per_token_scale, output_dtype)
    else:
        product = _plain(rows, stack)
    width = _narrow_weights.outputs_of(stack)
    out = rows.new_full((len(rows), width), torch.nan, dtype=output_dtype or rows.dtype)
    sizes = [] if rows.is_meta else counts.tolist()
    for expert, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        if size:
            out[end - size : end] = product(expert, slice(end - size, end))
    return [out]


def _plain(x: Tensor, stack: Tensor) -> _narrow_weights.Product:
    return lambda expert, rows: x[rows].float() @ stack[expert].float()


def _scaled(rows: Tensor, stack: Tensor, scale: Any, by_token: Any, output: Any) -> Any:
    """A card sums the integers first, so a row's result does not depend on its neighbours."""
    require(scale and by_token, "int8 is emulated only with scale and per_token_scale")
    pairs = (torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16)
    require((scale[0].dtype, output) in pairs, "scales are bf16 for bf16, and fp32 for fp16")
    require(scale[0].shape == stack.shape[::2], "the scale must be [E,N]")
    fits = by_token[0].dtype is torch.float32 and by_token[0].shape == rows.shape[:1]
    require(fits, "per_token_scale must be fp32 [M]")
    sums = _plain(rows, stack)
    return lambda expert, own: sums(expert, own) * scale[0][expert].float() * by_token[0][own, None]


@operator(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None)"
    " -> Tensor"
)
def token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    require(permuted_tokens.dim() == 2 and permuted_tokens.dtype in FLOATS, "not a float matrix")
    require(probs.dtype is permuted_tokens.dtype, "probs must have the tokens' dtype")
    require(probs.dim() == 2 and sorted_indices.shape == (probs.numel(),), "probs must be [T,K]")
    require(sorted_indices.dtype is torch.int32, "sorted_indices must be int32")
    require(len(sorted_indices) == len(permuted_tokens), "sorted_indices must name every row")
    every_row = (
        sorted_indices.sort().values == torch.arange(probs.numel(), device=probs.device)
    ).all()
    require(every_row, "sorted_indices must be unique and in range")
    gathered = permuted_tokens[sorted_indices].view(*probs.shape, -1)
    return torch.einsum("tk,tkh->th", probs.double(), gathered.double()).to(probs.dtype)
