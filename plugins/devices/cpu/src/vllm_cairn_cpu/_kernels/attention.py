"""Paged attention, over the cache layout that pages.h describes."""

from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import CacheLayout, CacheShape, PagedCache
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._native import DTYPES, Field, Library, heads

BLOCK = 16


def cache_layout(shape: CacheShape, block_size: int) -> CacheLayout:
    sizes = block_size, shape.key_width, shape.value_width
    if shape.gathered or any(size % BLOCK for size in sizes):
        return CacheLayout(block_size)
    return CacheLayout(BLOCK, key_order="hwt", value_order="htw")


def kernels(library: Library) -> list[Kernel]:
    def cache_write(key: Tensor, value: Tensor, cache: PagedCache) -> None:
        library.launch(
            "cache_write",
            *(*pages(cache.keys, cache.values), *heads(key), *heads(value)),
            *(cache.index.slots, key.shape[0]),
        )

    def paged_attention(
        cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, mass: Tensor | None
    ) -> None:
        index = cache.index
        library.launch(
            "attention",
            *(*pages(cache.keys, cache.values), *heads(query), *heads(out)),
            *(index.blocks, index.blocks.stride(0), index.query_starts, index.lengths),
            *(query.shape[0], query.shape[1] // shape.kv_heads, shape.window or 0),
            *(float(shape.scale), float(shape.soft_cap or 0), shape.causal, mass),
        )

    return [
        Kernel("cache_write", "cpu", cache_write, _takes_write),
        Kernel("paged_attention", "cpu", paged_attention, lambda c, s, q, o, _: takes(c, q, o)),
    ]


def _takes_write(key: Tensor, value: Tensor, cache: PagedCache) -> bool:
    tokens, room = key.shape[0], cache.index.slots.shape[0]
    fits = key.shape[:2] == value.shape[:2] == (tokens, cache.keys.shape[2]) and tokens <= room
    return fits and takes(cache, key, value)


def takes(cache: PagedCache, like_key: Tensor, like_value: Tensor) -> bool:
    keys, values = cache.keys, cache.values
    return (
        keys.dtype in DTYPES
        and like_key.dtype is like_value.dtype is keys.dtype
        and like_key.stride(2) == like_value.stride(2) == 1
        # Tokens are innermost only in the layout that cache_layout() gives these kernels.
        and (keys.shape[1], keys.stride(1), keys.stride(3)) == (BLOCK, 1, BLOCK)
        and (like_key.shape[2], like_value.shape[2]) == (keys.shape[3], values.shape[3])
    )


def pages(keys: Tensor, values: Tensor) -> tuple[Field, ...]:
    sizes = *keys.shape[2:], values.shape[3]
    return keys, values, keys.stride(0), values.stride(0), DTYPES[keys.dtype], *sizes
