"""Paged attention, over the cache layout that pages.h describes."""

import functools
from typing import Any

import torch
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import CacheLayout, CacheShape, PagedCache
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._native import DTYPES, Field, Library, block_table, heads, query_rows
from vllm_cairn_cpu._signature import Signature

BLOCK = 16

UNSCALED = (0,) * 8
"""The fields of the two HeadScales of a cache in floats."""

# Tokens are innermost only in the layout that cache_layout() gives these kernels.
_PAGES = {
    "block_size": "block",
    "keys": "T[blocks block kv_heads key_width]/kv_heads key_width block",
    "values": "T[blocks block kv_heads value_width]/kv_heads block value_width",
}
CACHE = _PAGES | {
    "table": "i32[rows columns]/columns",
    "query_starts": "i32[edges]",
    "lengths": "i32[rows]",
}
"""The start of a signature, for `cache_arguments` and under `is_whole`."""


def cache_layout(shape: CacheShape, block_size: int) -> CacheLayout:
    sizes = block_size, shape.key_width, shape.value_width
    if shape.contiguous_entries or any(size % BLOCK for size in sizes):
        return CacheLayout(block_size)
    return CacheLayout(BLOCK, key_order="hwt", value_order="htw")


def kernels(library: Library) -> list[Kernel]:
    def cache_write(key: Tensor, value: Tensor, cache: PagedCache) -> None:
        library.launch(
            "cache_write",
            *(*pages(cache.keys, cache.values), *heads(key), *heads(value)),
            *(cache.index.slots, key.shape[0], cache.keys.shape[0]),
        )

    def paged_attention(
        cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
    ) -> None:
        library.launch(
            "attention",
            *(*pages(cache.keys, cache.values), *heads(query), *heads(out)),
            *paged_rows(cache, query.shape[0]),
            *(*scoring(shape, query, lse), *UNSCALED),
        )

    def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
        library.launch("add_sinks", *heads(out), lse, sinks, DTYPES[out.dtype], *out.shape)

    return [
        Kernel("vllm_cairn_paged.ops:cache_write", "cpu", cache_write, _takes_write),
        Kernel("vllm_cairn_paged.ops:paged_attention", "cpu", paged_attention, _takes_attention),
        Kernel("vllm_cairn_variants.ops:add_sinks", "cpu", add_sinks, _SINKS.fits),
    ]


def scoring(shape: AttentionShape, query: Tensor, lse: Tensor | None) -> tuple[Field, ...]:
    """The fields of an Attention, from its group to its chunk."""
    slopes = _slopes(shape.alibi_slopes) if shape.alibi_slopes else None
    return (
        *(query.shape[1] // shape.kv_heads, shape.window or 0),
        *(float(shape.scale), float(shape.soft_cap or 0), shape.causal, lse),
        *(slopes, shape.chunk or 0),
    )


def takes_variants(shape: AttentionShape, query: Tensor) -> bool:
    if not (variants := shape.variants):
        return True
    slopes_fit = shape.alibi_slopes is None or len(shape.alibi_slopes) == query.shape[1]
    are_known = variants <= {"alibi_slopes", "chunk"}
    return are_known and slopes_fit and shape.causal and (shape.chunk or 0) >= 0


@functools.cache
def _slopes(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def is_whole(n: Any) -> bool:
    strips = n.key_width % BLOCK == n.value_width % BLOCK == 0
    return bool(strips and n.block == BLOCK and n.edges == n.rows + 1)


_WRITE = Signature(
    lambda n: n.block == BLOCK and n.tokens <= n.room,
    **_PAGES,
    slots="i32[room]",
    key="T[tokens* kv_heads key_width]/key_width",
    value="T[tokens* kv_heads value_width]/value_width",
)
_ATTENTION = Signature(
    lambda n: is_whole(n) and n.heads % n.kv_heads == 0,
    **CACHE,
    kv_heads="kv_heads",
    window="window*",
    query="T[tokens* heads key_width]/key_width",
    out="T[tokens* heads value_width]/value_width",
    lse="f32?[tokens* heads]",
)
_SINKS = Signature(
    lambda n: n.width % BLOCK == 0,
    out="T[tokens* heads width]/width",
    lse="f32[tokens* heads]",
    sinks="T[heads]",
)


def _takes_write(key: Tensor, value: Tensor, cache: PagedCache) -> bool:
    index = cache.index
    return _WRITE.fits(index.block_size, cache.keys, cache.values, index.slots, key, value)


def _takes_attention(cache: PagedCache, shape: AttentionShape, *tensors: Any) -> bool:
    arguments = *cache_arguments(cache), shape.kv_heads, shape.window or 0, *tensors
    return _ATTENTION.fits(*arguments) and takes_variants(shape, tensors[0])


def cache_arguments(cache: PagedCache) -> tuple[object, ...]:
    index = cache.index
    rows = index.blocks, index.query_starts, index.lengths
    return index.block_size, cache.keys, cache.values, *rows


def paged_rows(cache: PagedCache, tokens: int) -> tuple[Field, ...]:
    """The fields of a PagedRows."""
    index = cache.index
    table = block_table(index.blocks, cache.keys.shape[0])
    return *query_rows(index.query_starts, tokens), *table, index.lengths


def pages(keys: Tensor, values: Tensor) -> tuple[Field, ...]:
    sizes = *keys.shape[2:], values.shape[3]
    return keys, values, keys.stride(0), values.stride(0), DTYPES[keys.dtype], *sizes
