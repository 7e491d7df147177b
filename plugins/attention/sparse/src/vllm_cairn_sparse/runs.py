"""Selecting and attending among tensor-parallel ranks.

All heads read the same entries, so ranks that split the heads would each read them all. With
`enable_dsa_cp`, each takes a run of the step's tokens instead, with every head.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.collectives import padded, tensor_group
from vllm_cairn.step import SHORT_ROW, Batch
from vllm_cairn_sparse.caches import TokenIndex
from vllm_cairn_sparse.entries import index_of
from vllm_cairn_sparse.ops import Shortlist, Source, select_entries, sparse_attention

__all__ = ["attend", "select"]


class RunsIndex(TokenIndex):
    """The index of a causal cache that every rank has whole."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._run = TokenIndex(*arguments, **options)

    def update(self, view: Batch) -> None:
        super().update(view)
        if run := self.of_run(view.size):
            run.update(_own_rows(view))

    def of_run(self, tokens: int) -> TokenIndex | None:
        """A step of a few `tokens` is not worth the exchanges."""
        return self._run if tokens > SHORT_ROW else None


def select(
    query: Tensor, weights: Tensor, cache: PagedCache, shortlist: Shortlist | None, out: Tensor
) -> None:
    """`select_entries`, for arguments that are the same on every rank."""
    if (own := _own_cache(cache, len(query))) is None:
        select_entries(query, weights, cache, shortlist, out)
        return
    ranks, query = tensor_group(), _own(query)
    listed = shortlist and attrs.evolve(shortlist, runs=_own(shortlist.runs))
    chosen = out.new_empty(len(query), out.shape[1])
    select_entries(query, _own(weights), own, listed, chosen)
    out.copy_(ranks.all_gather(chosen)[: len(out)])
    if shortlist and listed and shortlist.made_here:
        shortlist.runs.copy_(ranks.all_gather(listed.runs)[: len(out)])


def attend(
    sources: Sequence[Source],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    """`sparse_attention`, for this rank's heads."""
    caches = [own for each in sources if (own := _own_cache(each.cache, len(query)))]
    if len(caches) < len(sources) or lse is not None:
        sparse_attention(sources, scale, sinks, query, rotary, out, lse)
        return
    ranks, each = tensor_group(), _run_length(len(query))
    given = [query] if rotary is None else [query, rotary]
    by_run = (padded(x, each * ranks.size).unflatten(0, (ranks.size, each)) for x in given)
    query, *turned = (x.transpose(0, 1).flatten(1, 2) for x in ranks.all_to_all(*by_run))
    sources = [
        Source(cache, None if source.chosen is None else _own(source.chosen), source.window)
        for source, cache in zip(sources, caches, strict=True)
    ]
    sinks, result = None if sinks is None else ranks.all_gather(sinks), torch.empty_like(query)
    sparse_attention(sources, scale, sinks, query, turned[0] if turned else None, result, None)
    (back,) = ranks.all_to_all(result.unflatten(1, (ranks.size, -1)).transpose(0, 1))
    out.copy_(back.flatten(0, 1)[: len(out)])


def _own_cache(cache: PagedCache, tokens: int) -> PagedCache | None:
    index = index_of(cache).of_run(tokens)
    return attrs.evolve(cache, index=index) if index else None


def _run_length(tokens: int) -> int:
    return -(-tokens // tensor_group().size)


def _own_rows(view: Batch) -> Batch:
    each, rows = _run_length(view.size), []
    first = tensor_group().rank * each
    for row, at in zip(view.rows, view.query_starts.tolist(), strict=False):
        start, stop = max(at, first), min(at + row.count, first + each)
        if row.request is not None and start < stop:  # Padding comes last.
            rows.append(attrs.evolve(row, start=row.start + start - at, count=stop - start))
    missing = each - sum(row.count for row in rows)
    return Batch(tuple(rows)).padded([missing] if missing else [])


def _own(x: Tensor) -> Tensor:
    each = _run_length(len(x))
    return padded(x[tensor_group().rank * each :][:each], each)
