"""Latent and sparse attention, and the indexer, over an int8 cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels import sparse
from vllm_cairn_cpu._kernels.attention import BLOCK, paged_rows
from vllm_cairn_cpu._native import DTYPES, Library, heads
from vllm_cairn_cpu._signature import Signature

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
        "int8_store_entries": (_store, _takes_store),
        "int8_latent_attention": (_latent, _takes_latent),
        "int8_select_entries": (sparse.select, _takes_selection),
        "int8_sparse_attention": (sparse.attend, _takes_sources),
    }
    return [
        Kernel(f"vllm_cairn_int8_cache.ops:{name}", "cpu", partial(run, library), accepts)
        for name, (run, accepts) in made.items()
    ]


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


def _calibrated(cache: Any) -> Tensor | None:
    return cache.calibration.scales if cache.calibration else None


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
