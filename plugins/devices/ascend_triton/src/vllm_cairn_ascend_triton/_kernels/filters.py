"""Grammar masks and penalties."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn.ops import Penalties
from vllm_cairn_ascend_triton._launching import (
    inlined,
    kernel,
    offer,
    on_cube_cores,
    on_vector_cores,
)

_WORDS = 128
_HIGH, _LOW, _CHUNK = 32, 128, 64
_SINGLE_BITS = (1 << np.arange(32, dtype=np.uint32)).view(np.int32)


@kernel(moves=lambda given: given.words.nbytes + 8 * given.count * given.VOCABULARY)
def mask(
    logits: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    single_bits: tl.tensor,
    count: int,
    width: int,
    VOCABULARY: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(VOCABULARY, 32 * WORDS)
    singles = tl.load(single_bits + tl.arange(0, 32))
    for item in range(tl.program_id(0), count * tiles, tl.num_programs(0)):
        number, first = item // tiles, item % tiles * WORDS
        columns, tokens = first + tl.arange(0, WORDS), 32 * first + tl.arange(0, 32 * WORDS)
        own = tl.load(words + number * width + columns, columns < width, 0)
        allowed = tl.reshape((own[:, None] & singles[None, :]).to(tl.float32), [32 * WORDS])
        cells = logits + tl.load(rows + number) * VOCABULARY + tokens
        scores = tl.load(cells, tokens < VOCABULARY, 0.0)
        tl.store(cells, tl.where(allowed == 0, -float("inf"), scores), tokens < VOCABULARY)


def _mask(
    logits: Tensor, rows: np.ndarray, words: np.ndarray, upload: Callable[[np.ndarray], Tensor]
) -> None:
    grid = on_vector_cores(len(rows) * triton.cdiv(logits.shape[1], 32 * _WORDS))
    given = (upload(np.ascontiguousarray(each)) for each in (rows, words, _SINGLE_BITS))
    mask[grid](logits, *given, *words.shape, logits.shape[1], _WORDS)


@inlined
def _occurrences(
    text: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    first: tl.tensor,
    HIGH: tl.constexpr,
    LOW: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """How often each of HIGH * LOW tokens from `first` on occurs.

    The chip scatters one element at a time. So a token's two digits are made one-hot, and the cube
    sums their outer products.
    """
    counts = tl.zeros([HIGH, LOW], tl.float32)
    for chunk in range(start, stop, CHUNK):
        positions = chunk + tl.arange(0, CHUNK)
        tokens = (tl.load(text + positions, positions < stop, -1) - first).to(tl.float32)
        high = tl.floor(tokens * (1 / LOW))
        is_high = tl.arange(0, HIGH).to(tl.float32)[:, None] == high[None, :]
        is_low = (tokens - high * LOW)[:, None] == tl.arange(0, LOW).to(tl.float32)[None, :]
        highs, lows = tl.where(is_high, 1.0, 0.0), tl.where(is_low, 1.0, 0.0)
        counts = tl.dot(highs.to(tl.float16), lows.to(tl.float16), counts)
    return tl.reshape(counts, [HIGH * LOW])


def _history(given: Any) -> int:
    return int(given.places[:, 3].sum())


@kernel(
    moves=lambda given: 8 * given.count * given.VOCABULARY + 4 * _history(given),
    multiplies=lambda given: 2 * given.VOCABULARY * _history(given),
)
def penalize(
    logits: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    factors: tl.tensor,
    count: int,
    width: int,
    VOCABULARY: tl.constexpr,
    HIGH: tl.constexpr,
    LOW: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    tiles = tl.cdiv(VOCABULARY, HIGH * LOW)
    for item in range(tl.program_id(0), count * tiles, tl.num_programs(0)):
        place, factor = places + item // tiles * 4, factors + item // tiles * 3
        first, repetition = item % tiles * HIGH * LOW, tl.load(factor)
        text = tokens + tl.load(place + 1) * width
        prompt, length = tl.load(place + 2).to(tl.int32), tl.load(place + 3).to(tl.int32)
        said = _occurrences(text, prompt, length, first, HIGH, LOW, CHUNK)
        unread = tl.where(repetition == 1, prompt, 0)
        seen = said + _occurrences(text, unread, prompt, first, HIGH, LOW, CHUNK)
        columns = first + tl.arange(0, HIGH * LOW)
        cells = logits + tl.load(place) * VOCABULARY + columns
        scores = tl.load(cells, columns < VOCABULARY, 0.0)
        lowered = tl.where(scores > 0, scores / repetition, scores * repetition)
        scores = tl.where(seen > 0, lowered, scores) - said * tl.load(factor + 1)
        tl.store(cells, scores - tl.minimum(said, 1.0) * tl.load(factor + 2), columns < VOCABULARY)


def _penalize(logits: Tensor, tokens: Tensor, penalties: Penalties) -> None:
    count, vocabulary = len(penalties.places), logits.shape[1]
    given = map(penalties.upload, (penalties.places, penalties.factors))
    penalize[on_cube_cores(count * triton.cdiv(vocabulary, _HIGH * _LOW))](
        logits, tokens, *given, count, tokens.stride(0), vocabulary, _HIGH, _LOW, _CHUNK
    )


KERNELS = [
    offer("mask_tokens", _mask, lambda logits, *_: logits.is_contiguous()),
    offer("penalize", _penalize, lambda logits, *_: logits.is_contiguous()),
]
