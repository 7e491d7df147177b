"""The int8 cache. Its codes lie as a float cache's numbers do, and the same kernels read them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels import sparse
from vllm_cairn_cpu._kernels.attention import (
    BLOCK,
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

# The start of a signature, for `_entry_arguments`.
_ENTRIES = {
    "block_size": "block",
    "width": "width",
    "turned": "turned*",
    "key_bytes": "key_bytes",
    "value_bytes": "value_bytes*",
    "keys": "i8[blocks each one key_bytes]/key_bytes",
    "values": "i8[blocks each one value_bytes*]/value_bytes",
    "table": "i32[rows columns]/columns",
}
_BY_TOKENS = {"token_rows": "i32[room]", "seen": "i32[room]"}
_STORE = Signature(
    sparse.covers,
    **_ENTRIES,
    slots="i32[room]",
    calibrated="f32?[one width]",
    x="T[tokens* one width]/width",
    rotary="T[tokens* one turned*]/turned",
)
_LATENT = Signature(
    lambda n: n.one == 1 and n.each == n.block and n.width % BLOCK == 0 and n.edges == n.rows + 1,
    **_ENTRIES,
    query_starts="i32[edges]",
    lengths="i32[rows]",
    query="T[tokens* heads width]/width",
    rotary="T[tokens* heads turned*]/turned",
    out="T[tokens* heads width]/width",
    lse="f32?[tokens* heads]",
)
_SELECT = Signature(
    lambda n: sparse.covers(n) and n.run_size < 2**31 and not n.turned,
    **_ENTRIES,
    **_BY_TOKENS,
    query="T[tokens* heads width]/width",
    weights="T[tokens* heads]/heads",
    runs="i32?[tokens* runs]",
    run_size="run_size",
    out="i32[tokens* count]",
)
_SOURCE = Signature(
    lambda n: sparse.covers(n) and n.width % BLOCK == 0,
    **_ENTRIES,
    **_BY_TOKENS,
    chosen="i32?[tokens* count]",
    window="window*",
    sinks="f32?[heads]",
    query="T[tokens* heads width]/width",
    rotary="T?[tokens* heads turned]/turned",
    out="T[tokens* heads width]/width",
    lse="f32?[tokens* heads]",
)


def kernels(library: Library) -> list[Kernel]:
    made: dict[str, tuple[Any, Any]] = {
        "int8_cache_write": (_write, _takes_write),
        "int8_paged_attention": (_attend, _takes_attention),
        "int8_store_entries": (_store, _takes_store),
        "int8_latent_attention": (_latent, _takes_latent),
        "int8_select_entries": (sparse.select, _takes_selection),
        "int8_sparse_attention": (sparse.attend, _takes_sources),
    }
    return [
        Kernel(f"{_OPS}:{name}", "cpu", partial(run, library), accepts)
        for name, (run, accepts) in made.items()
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


def _store(library: Library, x: Tensor, rotary: Tensor, cache: Any) -> None:
    blocks, each = cache.keys.shape[:2]
    library.launch(
        "int8_store_entries",
        *(*heads(cache.keys), *heads(cache.values), *sparse.entry_form(cache)),
        *(blocks, each, cache.index.block_size // each, _calibrated(cache)),
        *(*heads(x), *heads(rotary), cache.index.slots, DTYPES[x.dtype], len(x)),
    )


def _latent(
    library: Library,
    cache: Any,
    scale: float,
    query: Tensor,
    rotary: Tensor,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    library.launch(
        "int8_latent_attention",
        *(*heads(cache.keys), *sparse.entry_form(cache), cache.keys.shape[1]),
        *(*heads(query), *heads(rotary), *heads(out), *paged_rows(cache, len(query))),
        *(DTYPES[query.dtype], query.shape[1], float(scale), lse),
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


def _calibrated(cache: Any) -> Tensor | None:
    return cache.calibration.scales if cache.calibration else None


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


def _entry_arguments(cache: Any) -> tuple[object, ...]:
    form, index = cache.form, cache.index
    sizes = index.block_size, form.width, form.rotary_width, *form.bytes
    return *sizes, cache.keys, cache.values, index.blocks


def _takes_store(x: Tensor, rotary: Tensor, cache: Any) -> bool:
    tensors = cache.index.slots, _calibrated(cache), x, rotary
    return x.dtype is cache.form.dtype and _STORE.fits(*_entry_arguments(cache), *tensors)


def _takes_latent(cache: Any, scale: float, query: Tensor, *tensors: Tensor | None) -> bool:
    rows = cache.index.query_starts, cache.index.lengths
    fits = _LATENT.fits(*_entry_arguments(cache), *rows, query, *tensors)
    return fits and cache.form.is_packed and query.dtype is cache.form.dtype


def _takes_selection(query: Tensor, weights: Tensor, cache: Any, among: Any, out: Tensor) -> bool:
    shortlist, index = (among.runs, among.size) if among else (None, 1), cache.index
    tensors = index.rows, index.seen, query, weights, *shortlist, out
    return query.dtype is cache.form.dtype and _SELECT.fits(*_entry_arguments(cache), *tensors)


def _takes_sources(
    sources: Sequence[Any],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> bool:
    def takes(source: Any) -> bool:
        cache, tensors = source.cache, (sinks, query, rotary, out, lse)
        if not (form := getattr(cache, "form", None)):
            return sparse.takes_source(source, *tensors)
        where = cache.index.rows, cache.index.seen, source.chosen, source.window or 0
        fits = _SOURCE.fits(*_entry_arguments(cache), *where, *tensors)
        return fits and query.dtype is form.dtype and (rotary is not None or not form.rotary_width)

    return len(sources) <= sparse.MOST_SOURCES and all(map(takes, sources))
