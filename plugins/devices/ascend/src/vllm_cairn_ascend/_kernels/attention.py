"""Cache writes, and attention over the pages or over given keys."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import _fused_attention, _objections

# Older CANN releases refuse 256, which the start-up trial finds out.
_WIDTHS = 64, 128, 192, 256
_SPAN_WIDTHS = (64, 64), (128, 128), (192, 128), (256, 256)
_LARGEST_GROUP = 64
_WIDEST_TOKEN = 65535
_WIDEST_WITH_SINKS = 128
_MOST_MERGED = 16

# The absorbed form is for DeepSeek's widths alone.
_LATENT_WIDTHS = 512, 64
_MOST_LATENT_HEADS = 128
_LONGEST_LATENT_ROW = 16


def kernels(device: Device) -> list[Kernel]:
    mask, to_pages = _fused_attention.causal_mask(device), _fused_attention.objection_to_pages
    return [
        Kernel("vllm_cairn_paged.ops:cache_write", "ascend", _cache_write, _takes_write),
        Kernel(
            "vllm_cairn_paged.ops:paged_attention",
            "ascend",
            partial(_paged, mask),
            _takes_paged,
            to_pages,
        ),
        Kernel(
            "vllm_cairn_variants.ops:attention_with_sinks",
            "ascend",
            partial(_with_sinks, mask),
            _takes_sinks,
        ),
        Kernel(
            "vllm_cairn_mla.ops:latent_attention",
            "ascend",
            partial(_latent, mask),
            _takes_latent,
            to_pages,
        ),
        Kernel(
            "vllm_cairn_paged.ops:attention_with_lse",
            "ascend",
            partial(_span, mask),
            _takes_span,
            _objection_to_span,
        ),
        Kernel(
            "vllm_cairn_dcp.ops:merge_attention",
            "ascend",
            _merge,
            _takes_merge,
            _objection_to_merge,
        ),
    ]


def _paged(
    mask: Tensor,
    cache: PagedCache,
    shape: AttentionShape,
    query: Tensor,
    out: Tensor,
    lse: Tensor | None,
    **sinks: Tensor,
) -> None:
    _fused_attention.attend_pages(
        cache.index,
        out,
        lse,
        query,
        key=cache.keys.flatten(2),
        value=cache.values.flatten(2),
        num_key_value_heads=shape.kv_heads,
        scale=shape.scale,
        **_fused_attention.visibility(mask, shape.window, shape.causal),
        **sinks,
    )


def _with_sinks(
    mask: Tensor,
    cache: PagedCache,
    shape: AttentionShape,
    query: Tensor,
    out: Tensor,
    sinks: Tensor,
) -> None:
    _paged(mask, cache, shape, query, out, None, learnable_sink=sinks)


def _takes_paged(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, _: object
) -> bool:
    return _fused_attention.takes_pages(query, cache) and takes_shape(shape, query, out)


def _takes_sinks(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, sinks: Tensor
) -> bool:
    """The others go to the plain kernel, which says what it objects to."""
    return (
        type(cache) is PagedCache
        and query.dtype is sinks.dtype is torch.bfloat16
        and shape.value_width <= _WIDEST_WITH_SINKS
        and _takes_paged(cache, shape, query, out, None)
        and not _fused_attention.objection_to_pages(cache, shape, query)
    )


def takes_shape(shape: AttentionShape, query: Tensor, out: Tensor) -> bool:
    return (
        shape.soft_cap is None
        and not shape.variants
        and shape.key_width in _WIDTHS
        and shape.value_width == shape.key_width
        and query.shape[1] <= _LARGEST_GROUP * shape.kv_heads
        and shape.kv_heads * shape.key_width <= _WIDEST_TOKEN
        and out.is_contiguous()
    )


def _latent(
    mask: Tensor,
    cache: PagedCache,
    scale: float,
    query: Tensor,
    rotary: Tensor,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    tokens, heads, width = query.shape
    whole, whole_lse = out, lse
    query, rotary = map(_fused_attention.padded_heads, (query, rotary))
    if extra := query.shape[1] - heads:
        whole = query.new_empty(tokens, heads + extra, width)
        whole_lse = None if lse is None else lse.new_empty(tokens, heads + extra)
    _fused_attention.attend_pages(
        cache.index,
        whole,
        whole_lse,
        query,
        key=cache.keys.flatten(2),
        value=cache.keys.flatten(2),
        query_rope=rotary.contiguous(),
        key_rope=cache.values.flatten(2),
        num_key_value_heads=1,
        scale=scale,
        # Some CANN releases refuse a mask for rows of one token.
        **(_fused_attention.visibility(mask) if cache.index.longest_row > 1 else {}),
    )
    if extra:
        out.copy_(whole[:, :heads])
        if lse is not None and whole_lse is not None:
            lse.copy_(whole_lse[:, :heads])


def _takes_latent(
    cache: PagedCache, scale: float, query: Tensor, rotary: Tensor, out: Tensor, _: object
) -> bool:
    index = cache.index
    return (
        _fused_attention.takes_pages(query, cache)
        and (query.shape[2], rotary.shape[2]) == _LATENT_WIDTHS
        and query.shape[1] <= _MOST_LATENT_HEADS
        and len(query) <= index.host_query_starts[index.short_rows(_LONGEST_LATENT_ROW)]
        and out.is_contiguous()
    )


def _span(
    mask: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    out, lse = torch_npu.npu_fused_infer_attention_score(
        *(x.contiguous() for x in (query, key, value)),
        actual_seq_lengths=[len(query)],
        actual_seq_lengths_kv=[len(key)],
        input_layout="TND",
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        softmax_lse_flag=True,
        **(_fused_attention.visibility(mask) if causal else {}),
    )
    return out, lse[..., 0]


def _takes_span(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> bool:
    widths, grouped = (key.shape[2], value.shape[2]), query.shape[1] // key.shape[1]
    return widths in _SPAN_WIDTHS and grouped <= _LARGEST_GROUP


def _objection_to_span(query: Tensor, *_: object) -> str | None:
    return _objections.to_dtype(query.dtype)


def _merge(results: Tensor, lses: Tensor) -> Tensor:
    parts = lses.flatten(1).unbind(), results.float().flatten(1, 2).unbind()
    merged: Tensor = torch_npu.npu_attention_update(*parts, 0)[0]
    return merged.view(results.shape[1:]).to(results.dtype)


def _takes_merge(results: Tensor, lses: Tensor) -> bool:
    return results.shape[3] in range(8, 513, 8)


def _objection_to_merge(results: Tensor, lses: Tensor) -> str | None:
    if len(results) <= _MOST_MERGED:
        return None
    return f"the kernel needs a --decode-context-parallel-size of at most {_MOST_MERGED}"


def _cache_write(key: Tensor, value: Tensor, cache: PagedCache) -> None:
    torch_npu.npu_scatter_pa_kv_cache(
        key.contiguous(),
        value.contiguous(),
        cache.keys,
        cache.values,
        cache.index.slots[: len(key)],
        cache_mode="Norm",
    )


def _takes_write(key: Tensor, value: Tensor, cache: PagedCache) -> bool:
    alike = key.dtype is value.dtype is cache.keys.dtype
    return alike and cache.keys.is_contiguous() and cache.values.is_contiguous()
