"""Attention for long rows, over their new tokens and then over their cache, all rows at once."""

from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.indexes import PageIndex
from vllm_cairn_paged.coding import CodedCache
from vllm_cairn_paged.ops import attention_by_runs

__all__ = ["attend_long_rows", "short_tokens"]

# Spans keep memory from growing with the context.
_SHORTEST_SPAN = 1024


@attrs.frozen
class _LongRow:
    """A row that is too long for `PageIndex.attend_short`, and this rank's share of it."""

    number: int
    """The row of `PageIndex.blocks` that lists its blocks."""

    context: int
    """How many of its tokens earlier steps have cached."""

    new: slice
    """Where its new tokens are in what `RowIndex.joined` returns."""

    pieces: Sequence[tuple[slice, int]]
    """Runs of this rank's tokens, each with the number of new tokens up to its end."""

    @property
    def own(self) -> slice:
        """Where all of those are among this rank's tokens."""
        return slice(self.pieces[0][0].start, self.pieces[-1][0].stop)


def short_tokens(index: PageIndex) -> int:
    """The number of tokens before the first long row. Every rank has all of them."""
    return next((row.new.start for row in _long_rows(index)), index.view.size)


def attend_long_rows(
    cache: PagedCache,
    scale: float,
    query: Tensor,
    new: Sequence[Tensor],
    out: Tensor,
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda key, value: (key, value),
    sums: Tensor | None = None,
) -> None:
    """Fill those rows' part of `out`. It reads host values, so call it outside a graph.

    `new` is the joined pair that the step wrote to the cache. `expand` makes keys and values of it.
    `sums` gets the log of each softmax's denominator.
    """
    index = cache.index
    if not (rows := list(_long_rows(index))):
        return
    first, own = rows[0].new.start, slice(rows[0].own.start, rows[-1].own.stop)
    pair = new[0][first : rows[-1].new.stop], new[1][first : rows[-1].new.stop]
    if isinstance(cache, CodedCache):  # Or a result would depend on where its chunk began.
        pair = cache.rounded(*pair)
    result, lse = _over_new_tokens(rows, scale, query, *expand(*pair))
    for spans in _rounds(rows, max(len(pair[0]), _SHORTEST_SPAN)):
        parts = [range(row.own.start - own.start, row.own.stop - own.start) for row, _ in spans]
        taken: slice | Tensor = slice(parts[0].start, parts[-1].stop)
        if sum(map(len, parts)) < parts[-1].stop - parts[0].start:
            taken = index.upload(np.concatenate(parts))
        cached = index.read_all(cache, [(row.number, at.start, at.stop) for row, at in spans])
        runs = [(len(part), len(at)) for part, (_, at) in zip(parts, spans, strict=True)]
        known = expand(*(each.to(query.dtype) for each in cached))
        more, more_lse = attention_by_runs(query[own][taken], *known, scale, False, runs)
        result, so_far = result.float(), lse[taken]
        result[taken] = result[taken].lerp(more.float(), (more_lse - so_far).sigmoid()[..., None])
        lse[taken] = torch.logaddexp(so_far, more_lse)
    out[own] = result
    if sums is not None:
        sums[own] = lse


def _over_new_tokens(
    rows: Sequence[_LongRow], scale: float, query: Tensor, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """One call takes all pieces whose keys follow each other: of whole rows, that is all."""
    calls: list[list[tuple[slice, slice]]] = []
    for row in rows:
        start = row.new.start - rows[0].new.start
        for piece, seen in row.pieces:
            if not calls or calls[-1][-1][1].stop != start:
                calls.append([])
            calls[-1].append((piece, slice(start, start + seen)))
    results = []
    for call in calls:
        own, known = (slice(part[0].start, part[-1].stop) for part in zip(*call, strict=True))
        runs = [(piece.stop - piece.start, span.stop - span.start) for piece, span in call]
        results.append(attention_by_runs(query[own], keys[known], values[known], scale, True, runs))
    if len(results) == 1:
        return results[0]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])


def _rounds(rows: Sequence[_LongRow], most: int) -> Iterator[list[tuple[_LongRow, range]]]:
    """The rows' cached tokens, at `most` so many at a time, and in each round a row only once."""
    spans: list[tuple[_LongRow, range]] = []
    room = most
    for row in rows:
        for start in range(0, row.context, most):
            span = range(start, min(start + most, row.context))
            if len(span) > room:
                yield spans
                spans, room = [], most
            spans.append((row, span))
            room -= len(span)
    if spans:
        yield spans


def _long_rows(index: PageIndex) -> Iterator[_LongRow]:
    """The whole batch's rows, from the first that has more than `short_limit` tokens."""
    view, whole = index.view, index.view.whole
    spans, piece = view.query_starts.tolist(), 0
    reached = False
    for start, row in zip(whole.query_starts.tolist(), whole.rows, strict=False):
        first, piece = piece, piece + 1
        if view.split and piece < len(view.rows) and view.rows[piece].request is row.request:
            piece += 1
        reached = reached or row.count > index.short_limit
        if reached:
            pieces = [
                (slice(spans[each], spans[each + 1]), view.rows[each].stop - row.start)
                for each in range(first, piece)
            ]
            number = index.host_query_starts.index(spans[first])
            yield _LongRow(number, row.start, slice(start, start + row.count), pieces)
