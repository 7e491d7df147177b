"""Paged attention over an int8 cache, whose codes lie as a float cache's numbers do."""

from functools import partial
from typing import Any

from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels.attention import (
    CACHE,
    cache_arguments,
    is_whole,
    paged_rows,
    scoring,
    takes_variants,
)
from vllm_cairn_cpu._native import DTYPES, Field, Library, heads
from vllm_cairn_cpu._signature import Signature

_OPS = "vllm_cairn_int8_cache.ops"

_CODES = {name: stated.replace("T[", "i8[") for name, stated in CACHE.items()}
_WRITE = Signature(
    lambda n: is_whole(n) and n.tokens <= n.room,
    **_CODES,
    slots="i32[room]",
    key="T[tokens* kv_heads key_width]/key_width",
    value="T[tokens* kv_heads value_width]/value_width",
)
_ATTENTION = Signature(
    lambda n: is_whole(n) and n.heads % n.kv_heads == 0,
    **_CODES,
    kv_heads="kv_heads",
    window="window*",
    query="T[tokens* heads key_width]/key_width",
    out="T[tokens* heads value_width]/value_width",
    lse="f32?[tokens* heads]",
)
_PLANE = "i8[blocks block heads width]/"
_BY_TOKEN = Signature(
    lambda n: n.one == 1, codes=_PLANE, scales="f32[blocks block heads one]/heads block"
)
_BY_CHANNEL = Signature(codes=_PLANE, scales="f32[heads width]", offsets="i32[heads width]")


def kernels(library: Library) -> list[Kernel]:
    return [
        Kernel(f"{_OPS}:int8_cache_write", "cpu", partial(_write, library), _takes_write),
        Kernel(f"{_OPS}:int8_paged_attention", "cpu", partial(_attend, library), _takes_attention),
    ]


def _write(library: Library, key: Tensor, value: Tensor, cache: Any) -> None:
    library.launch(
        "int8_cache_write",
        *(*_pages(cache, key), *_scales(cache), *heads(key), *heads(value)),
        *(cache.index.slots, len(key), len(cache.keys)),
    )


def _attend(
    library: Library,
    cache: Any,
    shape: AttentionShape,
    query: Tensor,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    library.launch(
        "attention",
        *(*_pages(cache, query), *heads(query), *heads(out), *paged_rows(cache, len(query))),
        *(*scoring(shape, query, lse), *_scales(cache)),
    )


def _pages(cache: Any, x: Tensor) -> tuple[Field, ...]:
    """The fields of a Pages."""
    keys, values = cache.keys, cache.values
    sizes = *keys.shape[2:], values.shape[3]
    return keys, values, keys.stride(0), values.stride(0), DTYPES[x.dtype], *sizes


def _scales(cache: Any) -> list[Field]:
    """The fields of two HeadScales."""
    fields: list[Field] = []
    for _, own in cache.planes:
        by_token = isinstance(own, Tensor)
        fields += (own, own.stride(0), 0, 0) if by_token else (0, 0, own.scales, own.offsets)
    return fields


def _scales_fit(cache: Any) -> bool:
    return all(
        _BY_TOKEN.fits(codes, own)
        if isinstance(own, Tensor)
        else _BY_CHANNEL.fits(codes, own.scales, own.offsets)
        for codes, own in cache.planes
    )


def _takes_write(key: Tensor, value: Tensor, cache: Any) -> bool:
    return _WRITE.fits(*cache_arguments(cache), cache.index.slots, key, value) and _scales_fit(
        cache
    )


def _takes_attention(cache: Any, shape: AttentionShape, *tensors: Any) -> bool:
    arguments = *cache_arguments(cache), shape.kv_heads, shape.window or 0, *tensors
    return _ATTENTION.fits(*arguments) and takes_variants(shape, tensors[0]) and _scales_fit(cache)
