"""torch_npu's operators, from Huawei's documentation, with its limits for Atlas A2 and A3.

These get host aliases of their tensors. In a dry run they get meta tensors,
and give only the forms of their results. They share no code with Cairn's portable definitions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {}
"""By name: the schema, and the function."""

HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32


def operator(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS[schema.split("(")[0]] = schema, function
        return function

    return register


def require(condition: object, rule: str) -> None:
    """A rule about values holds in a dry run, whose meta tensors have none."""
    if not getattr(condition, "is_meta", False) and not condition:
        raise ValueError(rule)


@operator("npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    require(x.dtype in FLOATS and gamma.dtype is x.dtype, "gamma must have the input's float dtype")
    require(gamma.shape == x.shape[-1:], "gamma must have the size of the last dimension")
    rstd = (x.double().pow(2).sum(-1, keepdim=True) / x.shape[-1] + epsilon) ** -0.5
    return (x * rstd * gamma).to(x.dtype).contiguous(), rstd.float()


@operator(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "x1 and x2 must be alike")
    require(x1.numel(), "the input must not be empty")
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@operator("npu_swiglu(Tensor input, int dim=-1) -> Tensor")
def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    require(x.dtype in FLOATS, "the input must be fp16, bf16 or fp32")
    require(x.shape[dim] % 2 == 0, "the split dimension must be even")
    a, b = x.double().tensor_split(2, dim)
    return (a * a.sigmoid() * b).to(x.dtype)


@operator(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, float alpha=1.702,"
    " float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor"
)
def clipped_swiglu(
    x: Tensor,
    group_index: Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    require(x.dtype in FLOATS and x.dim() > 1, "x must be of floats, and of rank 2 or more")
    require(x.is_contiguous() and x.shape[-1] % 2 == 0, "x must be contiguous, and of even width")
    wide = x.double().clone()
    if group_index is not None:  # By op-plugin's page, only the groups' rows are worked out.
        require((group_index.dtype, group_index.dim()) == (torch.int64, 1), "groups must be int64")
        if not x.is_meta:
            wide.flatten(0, -2)[int(group_index.sum()) :] = torch.nan
    a, b = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.tensor_split(2, -1)
    a, b = a.clip(max=limit), b.clip(-limit, limit)
    return (a / (1 + (-alpha * a).exp()) * (b + bias)).to(x.dtype).contiguous()


@operator(
    "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *,"
    " int[]? mrope_section=None, str? rotary_mode='half') -> (Tensor, Tensor)"
)
def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None = None,
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    # op-plugin's RopeWithSinCosCacheKernelNpuOpApi.cpp makes the default a view of a temporary.
    require(mrope_section == [0, 0, 0], "without mrope_section=[0, 0, 0] it reads freed memory")
    span = cos_sin_cache.shape[1]
    require(positions.dim() == 1, "only plain RoPE, with 1-D positions, is emulated")
    require(positions.dtype is torch.int64, "positions must be int64")
    require(query.dtype in FLOATS, "the query must be fp16, bf16 or fp32")
    require(query.dtype is key.dtype is cos_sin_cache.dtype, "all three must have one dtype")
    require(span % (16 if query.dtype is torch.float32 else 32) == 0, "rotary_dim is not aligned")
    require(span <= head_size, "rotary_dim must not exceed head_size")
    require(rotary_mode in ("half", "interleave"), "rotary_mode must be half or interleave")
    turn = torch.complex(*cos_sin_cache[positions, None].double().split(span // 2, -1))

    def apply(x: Tensor) -> Tensor:
        fits = x.dim() == 2 and len(x) == len(positions) and x.shape[1] % head_size == 0
        require(fits and x.numel(), "query and key must be [tokens, heads * head_size]")
        heads = x.double().unflatten(1, (-1, head_size))
        axis = -2 if rotary_mode == "half" else -1
        pairs = heads[..., :span].unflatten(-1, (2, -1) if axis == -2 else (-1, 2))
        turned = torch.complex(*pairs.unbind(axis)) * turn
        rotated = torch.stack([turned.real, turned.imag], axis).flatten(-2)
        return torch.cat([rotated, heads[..., span:]], -1).flatten(1).to(x.dtype)

    return apply(query), apply(key)


@operator("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    require(logits.dim() == 2 and logits.dtype in FLOATS, "logits must be a float matrix")
    require(p is not None or k is not None, "p and k must not both be None")
    rows, vocabulary = logits.shape
    rising, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        require(k.dtype is torch.int32 and k.shape == (rows,), "k must be int32 [rows]")
        require(((k >= 1) & (k <= min(1024, vocabulary))).all(), "k must be from 1 to 1024")
        rising[rising < rising[torch.arange(rows), vocabulary - k, None]] = -torch.inf
    if p is not None:
        require(p.dtype is logits.dtype and p.shape == (rows,), "p must be [rows], as the logits")
        require(((p >= 0) & (p <= 1)).all(), "p must be from 0 to 1")
        unlikely = rising.double().softmax(-1).cumsum(-1) <= 1 - p[:, None].double()
        unlikely[:, -1] = False
        rising[unlikely] = -torch.inf
    return torch.empty_like(rising).scatter_(1, order, rising)


@operator(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache,"
    " Tensor(b!) value_cache, Tensor slot_mapping, *, str? cache_mode='PA_NZ') -> ()"
)
def scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str = "PA_NZ",
) -> None:
    require(cache_mode == "Norm", "a [blocks, block, heads, width] cache needs cache_mode='Norm'")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots must be int32 or int64")
    # That negative slots are skipped is not documented, but vllm-ascend relies on it.
    live = slot_mapping >= 0
    for new, cache in (key, key_cache), (value, value_cache):
        require(new.dtype is cache.dtype is key.dtype, "all must have one dtype")
        require(new.is_contiguous() and cache.is_contiguous(), "all must be contiguous")
        fits = cache.dim() == 4 and new.shape == (len(live), *cache.shape[2:])
        require(fits, "new entries must be [tokens, heads, width], as in the cache")
        require((slot_mapping < cache.shape[0] * cache.shape[1]).all(), "a slot is out of range")
        if not cache.is_meta:
            slots = slot_mapping[live].long()
            require(len(slots.unique()) == len(slots), "slots must be unique")
            cache.flatten(0, 1)[slots] = new[live]


@operator("npu_prefetch(Tensor input, Tensor? dependency, int max_size, int offset=0) -> ()")
def prefetch(x: Tensor, dependency: Tensor | None, max_size: int, offset: int = 0) -> None:
    require(max_size > 0, "max_size must be positive")
    require(0 <= offset < x.nbytes, "offset must lie within the tensor")


@operator("npu_format_cast(Tensor input, int acl_format) -> Tensor")
def format_cast(x: Tensor, acl_format: int) -> Tensor:
    """The values stay in order. The format is a mark that limits which operators may read them."""
    require(acl_format in (2, 29), "only ND (2) and FRACTAL_NZ (29) are emulated")
    require(x.is_contiguous() and x.dim() >= 2, "the input must be a contiguous matrix")
    require(x.dtype in (*HALVES, torch.int8), "NZ takes 8 or 16 bits")
    return x.clone()
