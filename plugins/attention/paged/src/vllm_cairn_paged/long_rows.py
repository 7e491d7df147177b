"""Attention for long rows, over their new tokens and then over their cache, a span at a time."""

from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.indexes import PageIndex
from vllm_cairn_paged.coding import CodedCache
from vllm_cairn_paged.ops import attention_with_lse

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
    for row in _long_rows(cache.index):
        pair = new[0][row.new], new[1][row.new]
        if isinstance(cache, CodedCache):  # Or a result would depend on where its chunk began.
            pair = cache.rounded(*pair)
        keys, values = expand(*pair)
        pieces = [
            attention_with_lse(query[piece], keys[:seen], values[:seen], scale, True)
            for piece, seen in row.pieces
        ]
        result, lse = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
        own = slice(row.pieces[0][0].start, row.pieces[-1][0].stop)
        step = max(len(keys), _SHORTEST_SPAN)
        for start in range(0, row.context, step):
            span = cache.index.read(cache, row.number, start, min(start + step, row.context))
            more, more_lse = attention_with_lse(query[own], *expand(*span), scale, False)
            result = result.float().lerp(more.float(), (more_lse - lse).sigmoid()[..., None])
            lse = torch.logaddexp(lse, more_lse)
        out[own] = result
        if sums is not None:
            sums[own] = lse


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
