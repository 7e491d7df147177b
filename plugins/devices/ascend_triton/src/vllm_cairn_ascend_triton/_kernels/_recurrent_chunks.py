"""The recurrence of long rows, as matrix products over chunks of their tokens.

With the state S before a chunk, its tokens' updates, its results and the state after it are

    U = direct - recalling S^T
    results = reading S^T + overlaps U
    S = S * kept + U^T lasting

`prepare_chunks` finds all but S and U, for all chunks at once, and `scan_chunks` takes each row's
in turn. Every exponent is a sum of log decays and never a difference, so none overflows or cancels.

Scratch tensors are [heads, tokens, width], in the dtype of the products. With one decay for each
head, `reading` and `lasting` are only fp32 factors, for the query and the key.
"""

from typing import Any

import triton.language as tl

from vllm_cairn_ascend_triton._kernels._recurrent_parts import (
    inverse_length,
    log_decay_of,
    row_lengths,
    sigmoid,
    step_of,
    turn_after,
)
from vllm_cairn_ascend_triton._launching import inlined, kernel


def _chunks(a: Any) -> int:
    return int(a.HEADS * sum(-(-length // a.CHUNK) for length in row_lengths(a)[1]))


def _moved(a: Any, *by_token: Any) -> float:
    scratch = a.reading, a.lasting, a.overlaps, a.direct, a.recalling
    whole = sum(x.nbytes for x in (*scratch, *by_token) if x is not None)
    return float(whole * sum(row_lengths(a)[1]) / a.tokens + _chunks(a) * a.KEYS * 4)


def _moved_in_scan(a: Any) -> float:
    vectors = () if a.BY_CHANNEL else (a.query, a.key)
    states = 2 * len(row_lengths(a)[1]) * a.states[0].nbytes
    return float(_moved(a, *vectors, a.value if a.direct is None else None, a.out) + states)


def _products_in_preparing(a: Any) -> float:
    """One in fp32 counts four times, as the cube unit takes so much longer over it."""
    levels, square, corrects = a.CHUNK.bit_length() - 1, 2 * a.CHUNK**2, a.write is not None
    overlaps = a.KEYS * (8 + 6 * levels if a.BY_CHANNEL else 1 + corrects) + 4 * a.CHUNK
    solving = 8 * (levels - 1) * a.CHUNK + a.KEYS + a.VALUES
    return float(_chunks(a) * square * (overlaps + corrects * solving))


def _products_in_scan(a: Any) -> float:
    with_state = 2 if a.direct is None else 3
    return float(_chunks(a) * 2 * a.CHUNK * a.VALUES * (with_state * a.KEYS + a.CHUNK))


@inlined
def _rows(
    first: tl.tensor,
    stride: int,
    count: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    width: int,
) -> tl.tensor:
    mask = (places[:, None] < count) & (columns[None, :] < width)
    return tl.load(first + places[:, None] * stride + columns[None, :], mask, 0.0)


@inlined
def _column(first: tl.tensor, stride: int, count: tl.tensor, places: tl.tensor) -> tl.tensor:
    """In fp32. A strided vector would take 32 bytes a value, as would all that is made of it."""
    return tl.sum(_rows(first, stride, count, places, tl.arange(0, 16), 1).to(tl.float32), 1)


@inlined
def _put(
    first: tl.tensor,
    stride: int,
    count: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    width: int,
    x: tl.tensor,
) -> None:
    mask = (places[:, None] < count) & (columns[None, :] < width)
    tl.store(
        first + places[:, None] * stride + columns[None, :], x.to(first.dtype.element_ty), mask
    )


@inlined
def _pairs(spans: tl.tensor) -> tl.tensor:
    """[token, earlier token]: whether they lie in the two spans of one pair."""
    earlier = tl.where(spans > 2 * tl.floor(spans / 2), spans - 1, -1.0)
    return earlier[:, None] == spans[None, :]


@inlined
def _inverse(matrix: tl.tensor, order: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Of the identity plus what `matrix` has below its diagonal.

    Inverted spans are joined in pairs. Unlike a power series, that stays accurate for like keys.
    """
    inverse = tl.where(order[:, None] == order[None, :], 1.0, tl.where(_pairs(order), -matrix, 0.0))
    spans = order
    for _ in range(1, LEVELS):
        spans = tl.floor(spans / 2)
        inverse -= tl.dot(tl.dot(inverse, tl.where(_pairs(spans), matrix, 0.0)), inverse)
    return inverse


@kernel(
    lambda a: _moved(a, a.query, a.key, a.forget, a.write, a.direct, a.rate, a.bias),
    _products_in_preparing,
)
def prepare_chunks(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    reading: tl.tensor,
    lasting: tl.tensor,
    overlaps: tl.tensor,
    direct: tl.tensor,
    recalling: tl.tensor,
    kept: tl.tensor,
    starts: tl.tensor,
    row_counts: tl.tensor,
    blocks: tl.tensor,
    tokens: int,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    forget: tl.tensor,
    write: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    forget_stride: int,
    write_stride: int,
    least: float,
    most: float,
    write_scale: float,
    FLOOR: tl.constexpr,
    LEVELS: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    kind = overlaps.dtype.element_ty
    turn, places, keys = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, KEY_TILE)
    for row in range(tl.load(row_counts), tl.load(row_counts + 1)):
        first, stop = tl.load(starts + row), tl.load(starts + row + 1)
        items = (stop - first + CHUNK - 1) // CHUNK * HEADS * tl.minimum(tl.load(blocks + first), 1)
        for item in range(turn, items, tl.num_programs(0)):
            token, head = first + item // HEADS * CHUNK, item % HEADS
            count, at = stop - token, token.to(tl.int64)
            own = head.to(tl.int64) * tokens + at
            last = kept + ((token // CHUNK + row) * HEADS + head).to(tl.int64) * KEYS + keys
            order = places.to(tl.float32)  # Integers are compared by the slow scalar unit.
            live = tl.where(order < count.to(tl.float32), 1.0, 0.0)
            so_far = tl.where(order[None, :] <= order[:, None], 1.0, 0.0)
            diagonal = order[None, :] == order[:, None]
            shared = head // SHARING * KEYS
            q = _rows(query + at * query_stride + shared, query_stride, count, places, keys, KEYS)
            k = _rows(key + at * key_stride + shared, key_stride, count, places, keys, KEYS)
            if write is not None:
                to_query = inverse_length(q.to(tl.float32)) * KEYS**-0.5
                to_key = inverse_length(k.to(tl.float32))
                opening = _column(write + at * write_stride + head, write_stride, count, places)
                strength = write_scale * sigmoid(opening)

            if BY_CHANNEL:
                z = _rows(
                    forget + at * forget_stride + head * KEYS,
                    forget_stride,
                    count,
                    places,
                    keys,
                    KEYS,
                )
                z = z.to(tl.float32) + tl.load(bias + head * KEYS + keys, keys < KEYS, 0.0)[None, :]
                rates = tl.load(rate + head * KEYS + keys, keys < KEYS, 0.0)[None, :]
                log_decay = log_decay_of(z, rates, least, most, FLOOR) * live[:, None]
                tl.store(last, tl.exp(tl.sum(log_decay, 0)), keys < KEYS)
                alike = tl.zeros([CHUNK, CHUNK], tl.float32)
                own_key = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)
                reads = tl.where(diagonal, own_key[:, None], 0.0)
                # The decay between two tokens is split at the middle of the pair of spans that
                # parts them, so that each takes one factor, and neither exceeds 1.
                spans = order
                for _ in range(LEVELS):
                    is_later = spans - 2 * tl.floor(spans / 2)
                    same = (spans[:, None] == spans[None, :]) & (so_far == is_later[:, None])
                    factor = tl.exp(tl.dot(tl.where(same, 1.0, 0.0), log_decay))
                    faded = (k * factor).to(kind)
                    alike += tl.where(_pairs(spans), tl.dot(faded, tl.trans(faded)), 0.0)
                    reads += tl.where(
                        _pairs(spans), tl.dot((q * factor).to(kind), tl.trans(faded)), 0.0
                    )
                    spans = tl.floor(spans / 2)
                to_end = tl.exp(tl.dot(1 - so_far, log_decay)) * to_key[:, None]
                _put(lasting + own * KEYS, KEYS, count, places, keys, KEYS, k * to_end)
                from_start = tl.exp(tl.dot(so_far, log_decay))
                _put(
                    reading + own * KEYS,
                    KEYS,
                    count,
                    places,
                    keys,
                    KEYS,
                    q * from_start * to_query[:, None],
                )
                recalled = k * from_start * to_key[:, None]
            else:
                z = _column(forget + at * forget_stride + head, forget_stride, count, places)
                z += tl.load(bias + head)
                log_decay = log_decay_of(z, tl.load(rate + head), least, most, FLOOR) * live
                tl.store(
                    last,
                    tl.exp(tl.zeros([KEY_TILE], tl.float32) + tl.sum(log_decay, 0)),
                    keys < KEYS,
                )
                if write is None:  # An update is then the value itself, so its step goes here.
                    to_query, to_key = live, step_of(z, least, most)
                earlier = so_far * log_decay[None, :]
                from_start = tl.exp(tl.sum(earlier, 1))
                to_end = tl.exp(tl.sum((1 - so_far) * log_decay[None, :], 1))
                tl.store(reading + own + places, from_start * to_query, places < count)
                tl.store(lasting + own + places, to_end * to_key, places < count)
                after = tl.where(order[None, :] < order[:, None], 1.0, 0.0)
                between = tl.exp(tl.dot(earlier, after)) * so_far
                reads = tl.dot(q.to(kind), tl.trans(k.to(kind))) * between
                if write is not None:
                    alike = tl.dot(k.to(kind), tl.trans(k.to(kind))) * between
                    recalled = k * (from_start * to_key)[:, None]

            reads *= to_query[:, None] * to_key[None, :]
            if skip is not None:
                reads += tl.where(diagonal, tl.load(skip + head), 0.0)
            _put(overlaps + own * CHUNK, CHUNK, count, places, places, CHUNK, reads)
            if write is not None:
                alike *= (strength * to_key)[:, None] * to_key[None, :]
                solver = (_inverse(alike, order, LEVELS) * strength[None, :]).to(kind)
                _put(
                    recalling + own * KEYS,
                    KEYS,
                    count,
                    places,
                    keys,
                    KEYS,
                    tl.dot(solver, recalled.to(kind)),
                )
                values = tl.arange(0, VALUE_TILE)
                v = _rows(
                    value + at * value_stride + head * VALUES,
                    value_stride,
                    count,
                    places,
                    values,
                    VALUES,
                )
                _put(
                    direct + own * VALUES,
                    VALUES,
                    count,
                    places,
                    values,
                    VALUES,
                    tl.dot(solver, v.to(kind)),
                )
        turn = turn_after(turn, items)


@kernel(_moved_in_scan, _products_in_scan)
def scan_chunks(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    reading: tl.tensor,
    lasting: tl.tensor,
    overlaps: tl.tensor,
    direct: tl.tensor,
    recalling: tl.tensor,
    kept: tl.tensor,
    starts: tl.tensor,
    row_counts: tl.tensor,
    blocks: tl.tensor,
    tokens: int,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    states: tl.tensor,
    out: tl.tensor,
    block_stride: int,
    BY_CHANNEL: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (VALUES + VALUE_TILE - 1) // VALUE_TILE
    kind = overlaps.dtype.element_ty
    places, keys, values = tl.arange(0, CHUNK), tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    begin = tl.load(row_counts) * (HEADS * STRIPS) + tl.program_id(0)
    for item in range(begin, tl.load(row_counts + 1) * (HEADS * STRIPS), tl.num_programs(0)):
        row, head, strip = (
            item // (HEADS * STRIPS),
            item // STRIPS % HEADS,
            item % STRIPS * VALUE_TILE,
        )
        first, stop = tl.load(starts + row), tl.load(starts + row + 1)
        block, width = tl.load(blocks + first).to(tl.int64), VALUES - strip
        column, shared = head * VALUES + strip, head // SHARING * KEYS
        if block > 0:
            home = states + block * block_stride + column * KEYS
            state = _rows(home, KEYS, width, values, keys, KEYS).to(tl.float32)
            for token in range(first, stop, CHUNK):
                count, at = stop - token, token.to(tl.int64)
                own = head.to(tl.int64) * tokens + at
                before = tl.trans(state.to(kind))
                if direct is None:
                    update = _rows(
                        value + at * value_stride + column,
                        value_stride,
                        count,
                        places,
                        values,
                        width,
                    ).to(tl.float32)
                else:
                    update = _rows(
                        direct + own * VALUES + strip, VALUES, count, places, values, width
                    ).to(tl.float32)
                    update -= tl.dot(
                        _rows(recalling + own * KEYS, KEYS, count, places, keys, KEYS), before
                    )
                if BY_CHANNEL:
                    result = tl.dot(
                        _rows(reading + own * KEYS, KEYS, count, places, keys, KEYS), before
                    )
                    k, lasts = _rows(lasting + own * KEYS, KEYS, count, places, keys, KEYS), update
                else:
                    q = _rows(
                        query + at * query_stride + shared, query_stride, count, places, keys, KEYS
                    )
                    k = _rows(key + at * key_stride + shared, key_stride, count, places, keys, KEYS)
                    result = tl.dot(q.to(kind), before)
                    result *= tl.load(reading + own + places, places < count, 0.0)[:, None]
                    lasts = update * tl.load(lasting + own + places, places < count, 0.0)[:, None]
                reads = _rows(overlaps + own * CHUNK, CHUNK, count, places, places, CHUNK)
                result += tl.dot(reads, update.to(kind))
                _put(
                    out + at * (HEADS * VALUES) + column,
                    HEADS * VALUES,
                    count,
                    places,
                    values,
                    width,
                    result,
                )
                last = kept + ((token // CHUNK + row) * HEADS + head).to(tl.int64) * KEYS + keys
                state *= tl.load(last, keys < KEYS, 0.0)[None, :]
                state += tl.dot(tl.trans(lasts.to(kind)), k.to(kind))
            _put(home, KEYS, width, values, keys, KEYS, state)
        else:
            for token in range(first, stop, CHUNK):
                unused = out + token.to(tl.int64) * (HEADS * VALUES) + column
                zeros = tl.zeros([CHUNK, VALUE_TILE], tl.float32)
                _put(unused, HEADS * VALUES, stop - token, places, values, width, zeros)
