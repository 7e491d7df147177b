"""Paged attention for wide heads that torch_npu's operator does not take."""

import math
from itertools import pairwise
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn_ascend_triton._kernels._entry_parts import has_rows
from vllm_cairn_ascend_triton._launching import BELOW, kernel, offer, on_cube_cores

_WIDTHS = range(144, 513, 16)
_SUMS = 8192  # The fp32 results that a program holds.
_KEY_BYTES = 32 << 10
_FEWEST_KEYS = 16
_NO_WINDOW = 1 << 24


def _work(given: Any) -> tuple[int, int]:
    """The keys that a launch reads, and its pairs of a query and a key."""
    keys = pairs = 0
    rows = zip(pairwise(given.starts.tolist()), given.lengths.tolist(), strict=True)
    for (start, stop), length in rows:
        keys += min(length, given.window + stop - start - 1)
        pairs += sum(min(max(0, length - back), given.window) for back in range(stop - start))
        if stop >= given.tokens:
            break
    return keys, pairs


def _bytes(given: Any) -> int:
    entry = given.KV_HEADS * (given.KEY_WIDTH + given.VALUE_WIDTH) * given.keys.itemsize
    return int(given.query.nbytes + given.out.nbytes + given.lse.nbytes + _work(given)[0] * entry)


def _products(given: Any) -> int:
    each = given.query.shape[1] * (given.KEY_WIDTH + given.VALUE_WIDTH)
    return int(2 * _work(given)[1] * each)


@kernel(_bytes, _products)
def wide_attention(
    query: tl.tensor,
    query_step: int,
    keys: tl.tensor,
    key_step: int,
    values: tl.tensor,
    value_step: int,
    table: tl.tensor,
    columns: int,
    block: int,
    starts: tl.tensor,
    lengths: tl.tensor,
    rows: int,
    window: int,
    scale: float,
    out: tl.tensor,
    lse: tl.tensor,
    tokens: int,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A product's rows are some `TOKENS` of a request, each with `HEADS` that share their keys."""
    PIECES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    some, heads = tl.arange(0, TOKENS)[:, None], tl.arange(0, HEADS)[None, :]
    across, along = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    near = tl.arange(0, KEYS)
    later = tl.reshape(some.to(tl.float32) + tl.zeros([1, HEADS], tl.float32), [TOKENS * HEADS])
    ahead = later[:, None] - near.to(tl.float32)[None, :]
    turn, stop = tl.program_id(0), tokens * 0
    for row in range(rows):
        start, length = stop, tl.load(lengths + row)
        stop = tl.where(start < tokens, tl.load(starts + row + 1), start)
        items = tl.cdiv(stop - start, TOKENS) * (KV_HEADS * PIECES)
        for item in range(turn, items, tl.num_programs(0)):
            first = start + item // (KV_HEADS * PIECES) * TOKENS
            shared, piece = item // PIECES % KV_HEADS, item % PIECES * HEADS
            head, position = shared * GROUP + piece, length - (stop - first)
            live = (some < stop - first) & (heads < GROUP - piece)
            inside = (some[:, :, None] < stop - first) & (heads[:, :, None] < GROUP - piece)
            own = query + first.to(tl.int64) * query_step + head * KEY_WIDTH
            own += some[:, :, None] * query_step + heads[:, :, None] * KEY_WIDTH + across[None]
            queries = tl.load(own, inside & (across[None] < KEY_WIDTH), 0.0)
            queries = tl.reshape(queries, [TOKENS * HEADS, KEY_TILE])
            best = tl.full([TOKENS * HEADS], -1e30, tl.float32)
            total = tl.full([TOKENS * HEADS], 1.0, tl.float32)  # It keeps padding finite.
            mean = tl.zeros([TOKENS * HEADS, VALUE_TILE], tl.float32)
            low, high = tl.maximum(position + 1 - window, 0), tl.minimum(position + TOKENS, length)
            for key in range(low // KEYS * KEYS, high, KEYS):
                found = tl.load(table + row.to(tl.int64) * columns + key // block).to(tl.int64)
                at = key % block * KV_HEADS + shared + near[:, None] * KV_HEADS
                held = (near[:, None] >= low - key) & (near[:, None] < high - key)
                page = keys + found * key_step + at * KEY_WIDTH + across
                page = tl.load(page, held & (across < KEY_WIDTH), 0.0)
                scores = tl.dot(queries, tl.trans(page)) * scale
                if CAP is not None:
                    scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))
                distance = ahead + (position - key).to(tl.float32)
                sees = (distance >= 0) & (distance < window.to(tl.float32))
                scores = tl.where(sees, scores, -float("inf"))
                peak = tl.maximum(best, tl.max(scores, 1))
                shares, fading = tl.exp(scores - peak[:, None]), tl.exp(best - peak)
                total, best = total * fading + tl.sum(shares, 1), peak
                given = values + found * value_step + at * VALUE_WIDTH + along
                given = tl.load(given, held & (along < VALUE_WIDTH), 0.0)
                mean = mean * fading[:, None] + tl.dot(shares.to(given.dtype), given)
            place = first.to(tl.int64) * (KV_HEADS * GROUP) + head
            target = some[:, :, None] * (KV_HEADS * GROUP) + heads[:, :, None]
            tl.store(
                out + place * VALUE_WIDTH + target * VALUE_WIDTH + along[None],
                tl.reshape(mean / total[:, None], [TOKENS, HEADS, VALUE_TILE]),
                inside & (along[None] < VALUE_WIDTH),
            )
            sums = tl.reshape(best + tl.log(total), [TOKENS, HEADS])
            tl.store(lse + place + some * (KV_HEADS * GROUP) + heads, sums, live)
        # The next row's first item falls to the next program, so that short rows take turns.
        turn = (turn + tl.num_programs(0) - items % tl.num_programs(0)) % tl.num_programs(0)


def _attend(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    index, tokens, group = cache.index, len(query), query.shape[1] // shape.kv_heads
    rows, widths = min(tokens, len(index.lengths)), (shape.key_width, shape.value_width)
    tiles = [next_power_of_2(width) for width in widths]
    if lse is None:  # A layer may ask for it only in some steps, which must not compile anew.
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    # The compiler would pad a tile of one head until it overflows.
    heads = min(next_power_of_2(max(group, 2)), at_once := _SUMS // max(tiles))
    wide_attention[on_cube_cores(tokens * shape.kv_heads * cdiv(group, heads))](
        *(query, query.stride(0), cache.keys, cache.keys.stride(0)),
        *(cache.values, cache.values.stride(0), index.blocks, index.blocks.stride(0)),
        *(index.block_size, index.query_starts[: rows + 1], index.lengths[:rows], rows),
        *(shape.window or _NO_WINDOW, float(shape.scale), out, lse, tokens),
        *(shape.soft_cap or None, shape.kv_heads, group, *widths, *tiles, at_once // heads, heads),
        math.gcd(index.block_size, _KEY_BYTES // (max(tiles) * query.itemsize)),
    )


def _takes(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> bool:
    return (
        shape.key_width in _WIDTHS
        and shape.value_width in range(16, _WIDTHS.stop, 16)
        and shape.causal
        and not shape.variants
        and cache.index.block_size % _FEWEST_KEYS == 0
        and has_rows(query)
        and query.dtype is cache.keys.dtype
        and all(x[0].is_contiguous() for x in (query, cache.keys, cache.values))
        and all(x is None or x.is_contiguous() for x in (out, lse))
    )


KERNELS = [offer("vllm_cairn_paged.ops:paged_attention", _attend, _takes, BELOW)]
