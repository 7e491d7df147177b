"""The portable definitions of selecting entries, and of attending to them.

Every cache is a `SparseCache`, with one head. Entries are numbered from the start of their
request, or under a window from where its `TokenIndex` starts. A token may see those that are
complete once it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.caches import PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation
from vllm_cairn_paged.coding import CacheOperation, CodedCache
from vllm_cairn_sparse.entries import compress_ratio_of, gather_from, index_of

__all__ = ["Shortlist", "Source", "select_blocks", "select_entries", "sparse_attention"]

# Bounds the pairs of a token and an entry in memory, which would grow with the square of a prompt.
_PAIRS_AT_ONCE = 1 << 17
_SCORES_AT_ONCE = 1 << 24
_SCORES_IN_A_KEY = 32  # What a gathered key counts as.


@attrs.frozen
class Shortlist:
    """For each token, some runs of `size` entries: int32 [tokens, count], rising, and then -1.

    If it is `made_here`, `select_entries` fills it with the newest run and those that hold the best
    scores. Otherwise only entries in these runs are selected.
    """

    runs: Tensor
    size: int
    made_here: bool


@attrs.frozen
class Source:
    """A token attends to its `chosen` entries, or else to the latest `window`, or else to all."""

    cache: PagedCache
    chosen: Tensor | None = None
    window: int | None = None


@CacheOperation
def select_entries(
    query: Tensor, weights: Tensor, cache: PagedCache, shortlist: Shortlist | None, out: Tensor
) -> None:
    """Fill the int32 [tokens, count] `out` with each token's best entries in any order, then -1.

    An entry's score is a sum over the heads of `query`, by [tokens, heads] `weights`, of the
    positive parts of their products with it.
    """
    outside_graph(_select_by_rows, query, weights, cache, shortlist, out)


def _select_by_rows(
    query: Tensor, weights: Tensor, cache: PagedCache, shortlist: Shortlist | None, out: Tensor
) -> None:
    index, rate = index_of(cache), compress_ratio_of(cache)
    for (start, stop), length in zip(
        pairwise(index.host_query_starts), index.host_lengths, strict=True
    ):
        numbers = torch.arange(max(1, length // rate), device=query.device)
        keys = gather_from(cache, index.rows[start : start + 1], numbers[None])[0][0]
        for own in _pieces(start, stop, len(numbers)):
            scores = ((query[own].float() @ keys.T).relu() * weights[own, :, None].float()).sum(1)
            visible = index.seen[own, None] // rate
            scores = scores.masked_fill(numbers >= visible, -torch.inf)
            if shortlist and shortlist.made_here:
                _nominate(scores, visible, shortlist.size, shortlist.runs[own])
            elif shortlist:
                scores = _restricted(scores, shortlist.size, shortlist.runs[own])
            _fill_with_best(scores, out[own])


def _nominate(scores: Tensor, visible: Tensor, size: int, runs: Tensor) -> None:
    padded = functional.pad(scores, (0, -scores.shape[1] % size), value=-torch.inf)
    peaks = padded.unflatten(1, (-1, size)).amax(2)
    newest = torch.arange(peaks.shape[1], device=peaks.device) == (visible - 1) // size
    _fill_with_best(peaks.masked_fill(newest, torch.inf), runs)


def _restricted(scores: Tensor, size: int, runs: Tensor) -> Tensor:
    numbers = torch.arange(scores.shape[1], device=scores.device)
    # Column 0 takes the marks of -1.
    barred = scores.new_full((len(scores), 2 + len(numbers) // size), -torch.inf)
    return scores + barred.scatter(1, runs.long() + 1, 0.0)[:, 1 + numbers // size]


def _fill_with_best(scores: Tensor, out: Tensor) -> None:
    best, numbers = scores.topk(min(out.shape[1], scores.shape[1]))
    rising = numbers.float().masked_fill(best == -torch.inf, torch.inf).sort().values
    out.fill_(-1)
    out[:, : rising.shape[1]] = rising.masked_fill(rising == torch.inf, -1)


@Operation
def select_blocks(query: Tensor, cache: PagedCache, size: int, out: Tensor) -> None:
    """Fill the int32 [heads, tokens, count] `out` with blocks of `size` entries: rising, then -1.

    They are the token's own, and those that hold the best products with that head of `query`.
    """
    outside_graph(_select_blocks, query, cache, size, out)


def _select_blocks(query: Tensor, cache: PagedCache, size: int, out: Tensor) -> None:
    index, heads = index_of(cache), len(out)
    starts, lengths = index.host_query_starts, index.host_lengths
    # Neighbouring rows of one size, such as all that decode, go together if there is room.
    for tokens, group in groupby(range(len(lengths)), lambda row: starts[row + 1] - starts[row]):
        rows = list(group)
        length = max(1, *(lengths[row] for row in rows))
        each = length * max(tokens * heads, _SCORES_IN_A_KEY)
        for some in _pieces(rows[0], rows[-1] + 1, each, _SCORES_AT_ONCE):
            keys = _first_entries(cache, some, length)
            numbers = torch.arange(length, device=keys.device)
            for own in _pieces(
                starts[some.start], starts[some.stop], heads * length, _SCORES_AT_ONCE
            ):
                seen = index.seen[own, None].expand(-1, heads).reshape(-1, 1)
                scores = query[own].float().reshape(len(keys), -1, keys.shape[2]) @ keys.mT
                scores = scores.flatten(0, 1).masked_fill(numbers >= seen, -torch.inf)
                _nominate(scores, seen, size, runs := out.new_empty(len(seen), out.shape[2]))
                out[:, own] = runs.unflatten(0, (-1, heads)).transpose(0, 1)


def _first_entries(cache: PagedCache, rows: slice, length: int) -> Tensor:
    """fp32 [rows, length, width]. Those beyond a row's own length can hold anything."""
    if isinstance(cache, CodedCache):
        own = torch.arange(rows.start, rows.stop, device=cache.keys.device)
        return gather_from(cache, own, torch.arange(length, device=own.device).repeat(len(own), 1))[
            0
        ]
    blocks = cache.index.blocks[rows, : -(-length // cache.index.block_size)]
    return cache.keys[blocks.long()].flatten(1, 3)[:, :length].float()


@CacheOperation
def sparse_attention(
    sources: Sequence[Source],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    """Fill `out` with each query's weighted mean of the entries that its `sources` give it.

    A score is `query` times an entry, plus `rotary` times the value beside that in the cache. The
    fp32 `sinks` are one more score for each head, of an entry of zeros. Padding's `out` is finite.

    `lse` is fp32 [tokens, heads], for the log of each softmax's denominator, which is finite too.
    Only with it may a token's chosen entries have gaps of -1 between them.
    """
    arguments = sources, scale, sinks, query, rotary, out, lse
    if all(source.chosen is not None or source.window for source in sources):
        _attend(*arguments)
    else:
        outside_graph(_attend, *arguments)


def _attend(
    sources: Sequence[Source],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    for own in _pieces(0, len(query), sum(map(_most_entries, sources))):
        entries, scores = [], []
        for source in sources:
            cache, numbers = source.cache, _numbers(source, own)
            keys, values = gather_from(cache, index_of(cache).rows[own], numbers)
            entries.append(keys)
            score = query[own].float() @ keys.mT
            if rotary is not None:
                score = score + rotary[own].float() @ values.mT
            scores.append((score * scale).masked_fill(numbers[:, None] < 0, -torch.inf))
        # Without sinks this only keeps padding, which sees nothing, finite.
        sink = scores[0].new_full((query.shape[1],), -1e30) if sinks is None else sinks
        scores.append(sink[:, None].expand(len(scores[0]), -1, 1))
        joined = torch.cat(scores, dim=2)
        out[own] = joined.softmax(-1)[..., :-1] @ torch.cat(entries, dim=1)
        if lse is not None:
            lse[own] = joined.logsumexp(-1)


def _most_entries(source: Source) -> int:
    if source.chosen is not None:
        return source.chosen.shape[1]
    return source.window or max(
        1, max(source.cache.index.host_lengths) // compress_ratio_of(source.cache)
    )


def _numbers(source: Source, own: slice) -> Tensor:
    """Those of these tokens' entries. The negative ones stand for none."""
    if source.chosen is not None:
        return source.chosen[own]
    visible = index_of(source.cache).seen[own, None] // compress_ratio_of(source.cache)
    return visible + torch.arange(-_most_entries(source), 0, device=visible.device)


def _pieces(start: int, stop: int, entries: int, most: int = _PAIRS_AT_ONCE) -> Iterator[slice]:
    step = max(1, most // entries)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))
