"""Gathered caches: storing entries, selecting them, and attending to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels.attention import BLOCK
from vllm_cairn_cpu._native import DTYPES, Field, Library, heads

_MOST_SOURCES = 2


def kernels(library: Library) -> list[Kernel]:
    def store(x: Tensor, pages: Tensor, index: Any) -> None:
        fields = x, x.stride(0), x.itemsize, index.slots, len(x)
        library.launch("store_entries", *entries(pages, index), *fields)

    def cache_write(key: Tensor, value: Tensor, cache: PagedCache) -> None:
        store(key, cache.keys, cache.index)
        store(value, cache.values, cache.index)

    def select(query: Tensor, weights: Tensor, cache: PagedCache, among: Any, out: Tensor) -> None:
        runs = (among.runs, among.runs.shape[1], among.size, among.made_here) if among else [0] * 4
        library.launch(
            "select_entries",
            *(*entries(cache.keys, cache.index), *heads(query), weights, weights.stride(0), out),
            *(*runs, DTYPES[query.dtype], *query.shape[:2], out.shape[1]),
        )

    def attend(
        sources: Sequence[Any],
        scale: float,
        sinks: Tensor | None,
        query: Tensor,
        rotary: Tensor | None,
        out: Tensor,
    ) -> None:
        fields = [_source(each) for each in sources]
        fields += [(0,) * len(fields[0])] * (_MOST_SOURCES - len(sources))
        turned = query[..., :0] if rotary is None else rotary
        library.launch(
            "sparse_attention",
            *(*fields[0], *fields[1], *heads(query), *heads(turned), *heads(out), sinks),
            *(DTYPES[query.dtype], *query.shape[:2], turned.shape[2], float(scale)),
        )

    return [
        Kernel("store_entries", "cpu", lambda x, c: store(x, c.keys, c.index), _takes_store),
        Kernel("cache_write", "cpu", cache_write, _takes_write),
        Kernel("select_entries", "cpu", select, _takes_selection),
        Kernel("sparse_attention", "cpu", attend, _takes_attention),
    ]


def entries(pages: Tensor, index: Any) -> tuple[Field, ...]:
    """The fields of an Entries."""
    _, each, _, width = pages.shape
    sizes = *pages.stride()[:2], each, index.block_size // each, width
    return pages, *sizes, index.blocks, index.blocks.stride(0), index.rows, index.seen


def fits(pages: Tensor, index: Any, *vectors: Tensor) -> bool:
    """Whether `pages` is a gathered cache of such [tokens, heads, width] vectors."""
    return (
        hasattr(index, "seen")
        and pages.dtype in DTYPES
        and (pages.shape[2], pages.stride(3)) == (1, 1)
        and all(len(x) <= len(index.seen) and x.dtype is pages.dtype for x in vectors)
        and all((x.shape[2], x.stride(2)) == (pages.shape[3], 1) for x in vectors)
    )


def _source(source: Any) -> tuple[Field, ...]:
    cache, most = source.cache, source.window if source.chosen is None else source.chosen.shape[1]
    pair = *entries(cache.keys, cache.index), *entries(cache.values, cache.index)
    return *pair, source.chosen, most


def _is_list(numbers: Tensor, tokens: int) -> bool:
    whole = numbers.dtype is torch.int32 and numbers.is_contiguous()
    return whole and len(numbers) == tokens and numbers.shape[1] > 0


def _takes_store(x: Tensor, cache: PagedCache) -> bool:
    return fits(cache.keys, cache.index, x)


def _takes_write(key: Tensor, value: Tensor, cache: PagedCache) -> bool:
    return _takes_store(key, cache) and fits(cache.values, cache.index, value)


def _takes_selection(
    query: Tensor, weights: Tensor, cache: PagedCache, among: Any, out: Tensor
) -> bool:
    return (
        fits(cache.keys, cache.index, query)
        and (weights.shape, weights.dtype, weights.stride(1)) == (query.shape[:2], query.dtype, 1)
        and all(_is_list(x, len(query)) for x in (out, among.runs if among else out))
    )


def _takes_attention(
    sources: Sequence[Any], _: float, sinks: Tensor | None, query: Tensor, rotary: Any, out: Tensor
) -> bool:
    return (
        0 < len(sources) <= _MOST_SOURCES
        and query.shape[2] % BLOCK == 0
        and out.shape == query.shape
        and (sinks is None or (sinks.dtype, sinks.shape) == (torch.float32, query.shape[1:2]))
        and all(
            fits(each.cache.keys, each.cache.index, query, out)
            and (rotary is None or fits(each.cache.values, each.cache.index, rotary))
            and (each.chosen is None or _is_list(each.chosen, len(query)))
            for each in sources
        )
    )
