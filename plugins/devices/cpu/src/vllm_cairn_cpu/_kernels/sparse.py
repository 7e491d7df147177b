"""Gathered caches: storing entries, selecting them, and attending to them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels.attention import BLOCK
from vllm_cairn_cpu._native import DTYPES, Field, Library, block_table, heads
from vllm_cairn_cpu._signature import Signature

MOST_SOURCES = 2
_FLOATS, _PACKED, _APART = range(3)

GATHERED = {
    "block_size": "block",
    "pages": "T[blocks each one width*]/width",
    "table": "i32[rows columns]/columns",
    "token_rows": "i32[room]",
    "seen": "i32[room]",
}
"""The start of a signature, for `gathered` and under `covers`."""


def covers(n: Any) -> bool:
    return bool(n.one == 1 and n.block % n.each == 0 and n.tokens <= n.room)


_STORE = Signature(covers, **GATHERED, slots="i32[room]", x="T[tokens* one width*]/width")
_SELECT = Signature(
    lambda n: covers(n) and n.run_size < 2**31,
    **GATHERED,
    query="T[tokens* heads width]/width",
    weights="T[tokens* heads]/heads",
    runs="i32?[tokens* runs]",
    run_size="run_size",
    out="i32[tokens* count]",
)
_BLOCKS = Signature(
    lambda n: covers(n) and n.block == n.each and n.size < 2**31,
    **GATHERED,
    query="T[tokens* heads width]/width",
    size="size",
    out="i32[heads tokens* count]",
)
_SOURCE = Signature(
    lambda n: covers(n) and n.width % BLOCK == 0,
    **GATHERED,
    values="T[blocks each one turned*]/turned",
    chosen="i32?[tokens* count]",
    window="window*",
    sinks="f32?[heads]",
    query="T[tokens* heads width]/width",
    rotary="T?[tokens* heads turned]/turned",
    out="T[tokens* heads width]/width",
    lse="f32?[tokens* heads]",
)


def kernels(library: Library) -> list[Kernel]:
    def store(x: Tensor, pages: Tensor, index: Any) -> None:
        fields = x, x.stride(0), x.itemsize, index.slots, len(x)
        library.launch("store_entries", *entries(pages, index), *fields)

    def cache_write(key: Tensor, value: Tensor, cache: PagedCache) -> None:
        store(key, cache.keys, cache.index)
        store(value, cache.values, cache.index)

    def select_blocks(query: Tensor, cache: PagedCache, size: int, out: Tensor) -> None:
        library.launch(
            "select_blocks",
            *(*entries(cache.keys, cache.index), *heads(query), out),
            *(DTYPES[query.dtype], *query.shape[:2], out.shape[2], size),
        )

    return [
        Kernel(
            "vllm_cairn_sparse.ops:select_blocks",
            "cpu",
            select_blocks,
            lambda query, cache, size, out: _BLOCKS.fits(*gathered(cache), query, size, out),
        ),
        Kernel(
            "vllm_cairn_sparse.entries:store_entries",
            "cpu",
            lambda x, c: store(x, c.keys, c.index),
            _takes_store,
        ),
        Kernel("vllm_cairn_paged.ops:cache_write", "cpu", cache_write, _takes_write),
        Kernel(
            "vllm_cairn_sparse.ops:select_entries",
            "cpu",
            partial(select, library),
            _takes_selection,
        ),
        Kernel(
            "vllm_cairn_sparse.ops:sparse_attention",
            "cpu",
            partial(attend, library),
            _takes_attention,
        ),
    ]


def select(
    library: Library, query: Tensor, weights: Tensor, cache: PagedCache, among: Any, out: Tensor
) -> None:
    runs = (among.runs, among.runs.shape[1], among.size, among.made_here) if among else [0] * 4
    library.launch(
        "select_entries",
        *(*_entry_cache(cache), *heads(query), weights, weights.stride(0), out),
        *(*runs, DTYPES[query.dtype], *query.shape[:2], out.shape[1]),
    )


def attend(
    library: Library,
    sources: Sequence[Any],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    fields = [_source(each) for each in sources]
    fields += [(0,) * len(fields[0])] * (MOST_SOURCES - len(sources))
    turned = query[..., :0] if rotary is None else rotary
    library.launch(
        "sparse_attention",
        *(*fields[0], *fields[1], *heads(query), *heads(turned), *heads(out), sinks),
        *(DTYPES[query.dtype], *query.shape[:2], turned.shape[2], float(scale), lse),
    )


def entries(pages: Tensor, index: Any) -> tuple[Field, ...]:
    """The fields of an Entries."""
    blocks, each, _, width = pages.shape
    sizes = *pages.stride()[:2], each, index.block_size // each, width
    return pages, *sizes, *block_table(index.blocks, blocks), index.rows, index.seen


def gathered(cache: PagedCache, pages: Tensor | None = None) -> tuple[object, ...]:
    """Its keys, or else these `pages`. Only a gathered cache has an index by token."""
    index = cache.index
    by_token = getattr(index, "rows", None), getattr(index, "seen", None)
    return index.block_size, cache.keys if pages is None else pages, index.blocks, *by_token


def _source(source: Any) -> tuple[Field, ...]:
    cache, most = source.cache, source.window if source.chosen is None else source.chosen.shape[1]
    return *_entry_cache(cache), source.chosen, most


def _entry_cache(cache: PagedCache) -> tuple[Field, ...]:
    """The fields of an EntryCache."""
    planes = *entries(cache.keys, cache.index), *entries(cache.values, cache.index)
    return *planes, *entry_form(cache)


def entry_form(cache: Any) -> tuple[int, ...]:
    """The fields of an EntryForm. Only an int8 cache has a `form`."""
    if form := getattr(cache, "form", None):
        return _PACKED if form.is_packed else _APART, form.width, form.rotary_width, form.tiles
    return _FLOATS, cache.keys.shape[3], cache.values.shape[3], 1


def _takes_store(x: Tensor, cache: PagedCache, pages: Tensor | None = None) -> bool:
    return _STORE.fits(*gathered(cache, pages), cache.index.slots, x)


def _takes_write(key: Tensor, value: Tensor, cache: PagedCache) -> bool:
    both = _takes_store(key, cache) and _takes_store(value, cache, cache.values)
    return both and len(key) == len(value)


def _takes_selection(
    query: Tensor, weights: Tensor, cache: PagedCache, among: Any, out: Tensor
) -> bool:
    shortlist = (among.runs, among.size) if among else (None, 1)
    fits = _SELECT.fits(*gathered(cache), query, weights, *shortlist, out)
    return fits and cache.values.shape == (*cache.keys.shape[:3], 0)


def _takes_attention(sources: Sequence[Any], scale: float, *tensors: Tensor | None) -> bool:
    return 0 < len(sources) <= MOST_SOURCES and all(takes_source(s, *tensors) for s in sources)


def takes_source(
    source: Any, sinks: object, query: object, rotary: object, out: object, lse: object = None
) -> bool:
    cache, window, tensors = source.cache, source.window or 0, (sinks, query, rotary, out, lse)
    fits = _SOURCE.fits(*gathered(cache), cache.values, source.chosen, window, *tensors)
    return fits and (rotary is not None or not cache.values.shape[3])  # Both rotary, or none.
