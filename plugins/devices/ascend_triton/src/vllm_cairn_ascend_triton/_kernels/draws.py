"""The keyed draw, and the verification of drafts against it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

_TILE = 2048


@inlined
def _scrambled(bits: tl.tensor) -> tl.tensor:
    # The vector cores have no unsigned integers, so each shift's sign bits are masked off.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
    return bits ^ ((bits >> 15) & 0x1FFFF)


@inlined
def _noise(tokens: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    bits = _scrambled(_scrambled(tokens + first) ^ second)
    whole = ((bits >> 16) & 0xFFFF).to(tl.float32) * 65536.0 + (bits & 0xFFFF).to(tl.float32)
    u = tl.minimum((whole + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # Of -log1p(-u).
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@kernel()
def draw(
    logits: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    rows: int,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        own = logits + row.to(tl.int64) * VOCABULARY
        first, second = tl.load(keys + 2 * row), tl.load(keys + 2 * row + 1)
        best = tl.full([TILE], -float("inf"), tl.float32)
        chosen = tl.zeros([TILE], tl.float32)  # Integers are compared by the slow scalar unit.
        for start in range(0, VOCABULARY, TILE):
            tokens = start + tl.arange(0, TILE)
            scores = tl.load(own + tokens, tokens < VOCABULARY, -float("inf"))
            scores = tl.where(scores == scores, scores, float("inf"))  # A NaN must be found.
            if first >= 0:
                scores += _noise(tokens, first.to(tl.int32), second.to(tl.int32))
            chosen = tl.where(scores > best, tokens.to(tl.float32), chosen)
            best = tl.where(scores > best, scores, best)
        token = tl.min(tl.where(best == tl.max(best, 0), chosen, VOCABULARY - 1.0), 0)
        tl.store(out + row, token.to(tl.int64))


def _draw(logits: Tensor, keys: Tensor) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.int64)
    tile = min(_TILE, triton.next_power_of_2(logits.shape[1]))
    draw[on_vector_cores(len(logits))](logits, keys, out, *logits.shape, tile)
    return out


def _takes_draw(logits: Tensor, keys: Tensor | None) -> bool:
    return keys is not None and logits.is_contiguous() and keys.is_contiguous()


@kernel(moves=lambda given: 28 * given.draws)
def verify(
    tokens: tl.tensor, places: tl.tensor, drawn: tl.tensor, agrees: tl.tensor, draws: int
) -> None:
    for number in range(tl.program_id(0), draws, tl.num_programs(0)):
        place, new = tokens + tl.load(places + number), tl.load(drawn + number).to(tl.int32)
        tl.store(agrees + number, (tl.load(place) == new).to(tl.int32))
        tl.store(place, new)


def _verify(tokens: Tensor, places: Tensor, drawn: Tensor) -> Tensor:
    agrees = tokens.new_empty(len(drawn))
    verify[on_vector_cores(len(drawn))](tokens, places, drawn, agrees, len(drawn))
    return agrees


KERNELS = [
    offer("gumbel_sample", _draw, _takes_draw),
    offer("vllm_cairn_verify.ops:verify_drafts", _verify, lambda *x: x[2].is_contiguous()),
]
