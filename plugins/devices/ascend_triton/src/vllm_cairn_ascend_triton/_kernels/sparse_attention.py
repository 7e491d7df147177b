"""Attention of all heads over one set of gathered entries, each of which is key and value."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from vllm_cairn_ascend_triton._kernels._entry_parts import has_rows, holds_entries, values_of
from vllm_cairn_ascend_triton._kernels.turning import takes_turn, turn_ends, turned
from vllm_cairn_ascend_triton._launching import (
    BELOW,
    inlined,
    kernel,
    offer,
    on_cube_cores,
    on_vector_cores,
)

_WIDTHS = 32, 64, 128, 256, 512
_HEADS = 16  # The cube's least. At a width of 512, the buffer holds the sums of no more.
_GATHERED_BYTES = 64 << 10
_MOST_ENTRIES = 128
_MOST_PARTS = 16


@inlined
def _attend_to(
    best: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    query: tl.tensor,
    rotary: tl.tensor,
    scale: float,
    token: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    parts: int,
    keys: tl.tensor,
    key_step: int,
    values: tl.tensor,
    value_step: int,
    table: tl.tensor,
    columns: int,
    each: int,
    rate: int,
    seen: tl.tensor,
    chosen: tl.tensor,
    most: int,
    GAPS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Carry a softmax on over a part of a source. A place without an entry reads a real one."""
    some, channels = tl.arange(0, ENTRIES), tl.arange(0, query.shape[1])[None, :]
    visible, blocks = tl.load(seen + token) // rate, table + row * columns
    count = tl.minimum(visible, most)
    if GAPS and chosen is not None:
        count = tl.minimum(visible, 1) * most
    for start in range(part * ENTRIES, count, parts * ENTRIES):
        if chosen is None:
            numbers = visible - 1 - start - some
            real = some.to(tl.float32) < (count - start).to(tl.float32)
            numbers = tl.maximum(numbers, visible - count)
        else:
            numbers = tl.load(chosen + token * most + start + some, some < count - start, -1)
            real = numbers.to(tl.float32) >= 0
            numbers = tl.maximum(numbers, 0)
        found, within = tl.load(blocks + numbers // each).to(tl.int64), numbers % each
        entries = tl.load(keys + (found * key_step + within * query.shape[1])[:, None] + channels)
        scores = tl.dot(query, tl.trans(entries))
        if values is not None:
            places = (found * value_step + within * rotary.shape[1])[:, None]
            ends = tl.load(values + places + tl.arange(0, rotary.shape[1])[None, :])
            scores += tl.dot(rotary, tl.trans(ends))
        scores = scores * scale + tl.where(real, 0.0, -float("inf"))[None, :]
        peak = tl.maximum(best, tl.max(scores, 1))
        shares, fading = tl.exp(scores - peak[:, None]), tl.exp(best - peak)
        total, best = total * fading + tl.sum(shares, 1), peak
        mean = mean * fading[:, None] + tl.dot(shares.to(entries.dtype), entries)
    return best, total, mean


def _pairs(given: Any) -> int:
    """Of a token and an entry."""
    sources = (given.seen, given.rate, given.most), (given.seen2, given.rate2, given.most2)
    return sum(
        int((values_of(seen) // rate).clamp(max=most).sum())
        for seen, rate, most in sources
        if seen is not None
    )


def _bytes(given: Any) -> int:
    own = given.query, given.rotary, given.out, given.lse
    entry = (given.WIDTH + given.TURNED) * given.query.itemsize + 8
    return int(sum(x.nbytes for x in own if x is not None) + _pairs(given) * entry)


@kernel(_bytes, lambda given: 2 * _pairs(given) * given.heads * (2 * given.WIDTH + given.TURNED))
def sparse_attention(
    query: tl.tensor,
    query_step: int,
    query_head_step: int,
    rotary: tl.tensor,
    rotary_step: int,
    rotary_head_step: int,
    values: tl.tensor,
    value_step: int,
    rows: tl.tensor,
    keys: tl.tensor,
    key_step: int,
    table: tl.tensor,
    columns: int,
    each: int,
    rate: int,
    seen: tl.tensor,
    chosen: tl.tensor,
    most: int,
    keys2: tl.tensor,
    key_step2: int,
    table2: tl.tensor,
    columns2: int,
    each2: int,
    rate2: int,
    seen2: tl.tensor,
    chosen2: tl.tensor,
    most2: int,
    sinks: tl.tensor,
    scale: float,
    out: tl.tensor,
    lse: tl.tensor,
    tokens: int,
    heads: int,
    parts: int,
    GAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    HEADS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """`out` and `lse` have a result for each of the `parts` into which the entries are dealt."""
    some, channels = tl.arange(0, HEADS), tl.arange(0, WIDTH)[None, :]
    pieces = tl.cdiv(heads, HEADS)
    for item in range(tl.program_id(0), parts * tokens * pieces, tl.num_programs(0)):
        part, token = item // pieces // tokens, (item // pieces % tokens).to(tl.int64)
        first = item % pieces * HEADS
        live, row = some < heads - first, tl.load(rows + token).to(tl.int64)
        own = query + token * query_step + first * query_head_step
        queries = tl.load(own + some[:, None] * query_head_step + channels, live[:, None], 0.0)
        ends = queries
        if rotary is not None:
            own = rotary + token * rotary_step + first * rotary_head_step
            places = some[:, None] * rotary_head_step + tl.arange(0, TURNED)[None, :]
            ends = tl.load(own + places, live[:, None], 0.0)
        # The softmax starts with its sink. Without one, that only keeps padding finite.
        best, total = tl.full([HEADS], -1e30, tl.float32), tl.full([HEADS], 1.0, tl.float32)
        if sinks is not None:
            best = tl.load(
                sinks + first + some, some < tl.where(part == 0, heads - first, 0), -1e30
            )
        mean = tl.zeros([HEADS, WIDTH], tl.float32)
        # fmt: off
        best, total, mean = _attend_to(
            best, total, mean, queries, ends, scale, token, row, part, parts,
            keys, key_step, values, value_step, table, columns, each, rate, seen, chosen, most,
            GAPS, ENTRIES,
        )
        if keys2 is not None:
            best, total, mean = _attend_to(
                best, total, mean, queries, ends, scale, token, row, parts - 1 - part, parts,
                keys2, key_step2, None, 0, table2, columns2, each2, rate2, seen2, chosen2, most2,
                GAPS, ENTRIES,
            )
        # fmt: on
        place = (part * tokens + token) * heads + first
        target = out + place * WIDTH + some[:, None] * WIDTH + channels
        tl.store(target, mean / total[:, None], live[:, None])
        if lse is not None:
            tl.store(lse + place + some, best + tl.log(total), live)


@kernel(lambda given: given.means.nbytes + given.lse.nbytes + 2 * given.out.nbytes)
def join_parts(
    means: tl.tensor,
    lse: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    parts: int,
    tokens: int,
    heads: int,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Weigh the parts of `sparse_attention`, and undo the rotation of their sum."""
    PLAIN: tl.constexpr = WIDTH - SPAN
    some, count = tl.arange(0, PARTS), tokens * heads
    channels, last = tl.arange(0, WIDTH), tl.arange(0, SPAN)
    for item in range(tl.program_id(0), count, tl.num_programs(0)):
        sums = tl.load(lse + item + some * count, some < parts, -float("inf"))
        shares = tl.exp(sums - tl.max(sums, 0))
        shares, live = (shares / tl.sum(shares, 0))[:, None], some[:, None] < parts
        own, target = means + item * WIDTH + some[:, None] * (count * WIDTH), out + item * WIDTH
        if PLAIN > 0:
            whole = tl.load(own + channels[None, :], live, 0.0).to(tl.float32)
            tl.store(target + channels, tl.sum(whole * shares, 0), channels < PLAIN)
        ends = tl.sum(tl.load(own + PLAIN + last[None, :], live, 0.0).to(tl.float32) * shares, 0)
        turn = angles + tl.load(positions + item // heads) * SPAN
        tl.store(target + PLAIN + last[None, :], turned(ends[None, :], turn, -1.0, SPAN, SPAN))


def _source(source: Any, tokens: int) -> tuple[Any, ...]:
    """The kernel's arguments from `keys` to `most`."""
    keys, index, chosen = source.cache.keys, source.cache.index, source.chosen
    room = index.blocks.shape[1] * keys.shape[1]
    most = source.window or room if chosen is None else chosen.shape[1]
    sizes = index.blocks.stride(0), keys.shape[1], index.block_size // keys.shape[1]
    return keys, keys.stride(0), index.blocks, *sizes, index.seen[:tokens], chosen, most


def _entries_at_once(query: Tensor) -> int:
    return min(_MOST_ENTRIES, _GATHERED_BYTES // (query.shape[2] * query.itemsize))


def _attend(
    sources: Sequence[Any],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
    gaps: bool = True,
) -> None:
    (tokens, heads, width), cache = query.shape, sources[0].cache
    parts = out.numel() // query.numel()
    turning: tuple[Any, ...] = None, 0, 0, None, 0
    if rotary is not None:
        turning = rotary, *rotary.stride()[:2], cache.values, cache.values.stride(0)
    second = _source(sources[1], tokens) if sources[1:] else (None, 0, None, 0, 1, 1, None, None, 0)
    sparse_attention[on_cube_cores(parts * tokens * cdiv(heads, _HEADS))](
        *(query, *query.stride()[:2], *turning, cache.index.rows),
        *(*_source(sources[0], tokens), *second, sinks, float(scale), out, lse, tokens, heads),
        *(parts, gaps and lse is not None, width, 0 if rotary is None else rotary.shape[2]),
        *(_HEADS, _entries_at_once(query)),
    )


def _attend_and_turn(
    sources: Sequence[Any],
    scale: float,
    sinks: Tensor,
    query: Tensor,
    positions: Tensor,
    angles: Tensor,
    out: Tensor,
) -> None:
    """Few tokens would leave most cores idle, so several then share each one's entries."""
    tokens, heads, width = query.shape
    tiles = sum(cdiv(_source(each, tokens)[-1], _entries_at_once(query)) for each in sources)
    items = tokens * cdiv(heads, _HEADS)
    parts = max(1, on_cube_cores(items * min(tiles, _MOST_PARTS))[0] // items)
    means = out.new_empty(parts, *out.shape) if parts > 1 else out
    lse = out.new_empty(parts, tokens, heads, dtype=torch.float32)
    _attend(sources, scale, sinks, query, None, means, lse, gaps=False)
    if parts == 1:
        turn_ends(out, positions, angles, 0, True)
        return
    join_parts[on_vector_cores(tokens * heads)](
        *(means, lse, positions, angles, out, parts, tokens, heads),
        *(width, angles.shape[1], _MOST_PARTS),
    )


def _takes(
    sources: Sequence[Any],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> bool:
    width, cache = query.shape[2], sources[0].cache
    if rotary is not None and not (
        (len(sources), rotary.dtype) == (1, query.dtype)
        and rotary.shape[2] in _WIDTHS
        and has_rows(rotary)
        and holds_entries(cache, rotary.shape[2], cache.values)
    ):
        return False
    whole, caches = (out, lse, sinks, *(s.chosen for s in sources)), [s.cache for s in sources]
    return (
        len(sources) <= 2
        and width in _WIDTHS
        and has_rows(query)
        and all(x is None or x.is_contiguous() for x in whole)
        and all(holds_entries(each, width) and each.keys.dtype is query.dtype for each in caches)
    )


def _takes_with_turn(
    sources: Sequence[Any],
    scale: float,
    sinks: Tensor,
    query: Tensor,
    positions: Tensor,
    angles: Tensor,
    out: Tensor,
) -> bool:
    """Not where the ranks trade heads for tokens."""
    return (
        _takes(sources, scale, sinks, query, None, out)
        and takes_turn(out, positions, angles)
        and angles.shape[1] in (16, 32, 64)
        and not sources[0].cache.index.of_run(len(query))
    )


KERNELS = [
    offer("vllm_cairn_sparse.ops:sparse_attention", _attend, _takes, BELOW),
    offer("vllm_cairn_deepseek_v4.ops:attend_entries", _attend_and_turn, _takes_with_turn),
]
