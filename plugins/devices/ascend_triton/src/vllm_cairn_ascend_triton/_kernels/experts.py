"""Choosing experts, adding their biases, and adding up their answers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_vector_cores

_MOST_EXPERTS, _SCORES_AT_ONCE = 2048, 2048
_TILE, _BIASED_ROWS, _BIASED_COLUMNS = 4096, 8, 1024
_SCORINGS = "softmax", "sigmoid", "sqrtsoftplus"
_HALVES = torch.float16, torch.bfloat16


@inlined
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == 0:
        shares = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores = shares / tl.sum(shares, 1)[:, None]
    elif SCORING == 1:
        scores = tl.sigmoid(logits)
    else:
        u = tl.exp(-tl.abs(logits))
        series = u * (1 - u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u * (1 / 5)))))  # Of log1p(u).
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tl.where(u < 1 / 32, series, tl.log(1 + u)))
    return scores


@kernel()
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    given: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    tokens: int,
    token_stride: int,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    TOP_TILE: tl.constexpr,
) -> None:
    lines, experts = tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    places = tl.arange(0, TOP_TILE)[None, :]
    # Integers are compared by the slow scalar unit.
    numbers, turns = experts.to(tl.float32), places.to(tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        own = logits + first.to(tl.int64) * token_stride + (lines * token_stride + experts)
        mask = (lines < tokens - first) & (experts < EXPERTS)
        scores = _scores(tl.load(own, mask, -float("inf")).to(tl.float32), SCORING)
        at, kept = (
            first * TOP_K + (lines * TOP_K + places),
            (lines < tokens - first) & (places < TOP_K),
        )
        ranks = scores
        if bias is not None:
            ranks += tl.load(bias + experts, experts < EXPERTS, 0.0)
        # A token whose scores are not finite still gets experts that exist, and that differ.
        ranks = tl.where(numbers < EXPERTS, tl.where(ranks > -3e38, ranks, -3e38), -float("inf"))
        taken, shares = (
            tl.zeros([ROWS, TOP_TILE], tl.float32),
            tl.zeros([ROWS, TOP_TILE], tl.float32),
        )
        if given is not None:
            taken = tl.load(given + at, kept, 0).to(tl.float32)
        for turn in range(TOP_K):
            is_turn = turns == turn.to(tl.float32)
            if given is None:
                is_best = ranks == tl.max(ranks, 1)[:, None]
                best = tl.min(tl.where(is_best, numbers, 1.0 * TILE), 1)[:, None]
                ranks = tl.where(numbers == best, -float("inf"), ranks)
                taken = tl.where(is_turn, best, taken)
            else:
                best = tl.sum(tl.where(is_turn, taken, 0.0), 1)[:, None]
            share = tl.sum(tl.where(numbers == best, scores, 0.0), 1)[:, None]
            shares = tl.where(is_turn, share, shares)
        if RENORMALIZES:
            shares /= tl.sum(shares, 1)[:, None] + 1e-20
        tl.store(weights + at, shares * scale, kept)
        tl.store(chosen + at, taken.to(tl.int32), kept)


def _route(logits: Tensor, routing: Any) -> tuple[Tensor, Tensor]:
    (tokens, experts), top_k = logits.shape, routing.top_k
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    chosen, tile = torch.empty_like(weights, dtype=torch.int32), triton.next_power_of_2(experts)
    rows = min(32, _SCORES_AT_ONCE // tile)
    given = None if routing.given is None else routing.given.contiguous()
    route[on_vector_cores(triton.cdiv(tokens, rows))](
        *(logits, routing.bias, given, weights, chosen, tokens, logits.stride(0)),
        *(float(routing.scale), experts, top_k, _SCORINGS.index(routing.scoring)),
        *(bool(routing.renormalize), rows, tile, triton.next_power_of_2(top_k)),
    )
    return weights, chosen


def _takes_routing(logits: Tensor, routing: Any) -> bool:
    """Not the one form that the operator does alone."""
    is_plain = logits.dtype is torch.float32 and routing.given is None
    has_operator = is_plain and routing.scoring == "sigmoid" and routing.renormalize
    fits = logits.stride(1) == 1 and logits.shape[1] <= _MOST_EXPERTS
    return fits and routing.top_groups >= routing.groups and not has_operator


def _combined(a: Any) -> float:
    live = a.rows if a.expert_counts is None else float(a.expert_counts.sum())
    others = (each for each in (a.places, a.weights, a.shared, a.out) if each is not None)
    return float(live * a.WIDTH * a.answers.itemsize + sum(each.nbytes for each in others))


@kernel(_combined)
def combine(
    answers: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    expert_counts: tl.tensor,  # Only to tell how many of the `rows` are read.
    out: tl.tensor,
    rows: int,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles, columns = (WIDTH + TILE - 1) // TILE, tl.arange(0, TILE)
    for item in range(tl.program_id(0), rows // TOP_K * tiles, tl.num_programs(0)):
        token, start = item // tiles, item % tiles * TILE
        mask, own = columns < WIDTH - start, token.to(tl.int64) * WIDTH + start
        total = tl.zeros([TILE], tl.float32)
        for choice in range(token * TOP_K, token * TOP_K + TOP_K):
            place = tl.load(places + choice)
            if place >= 0:
                row = tl.load(answers + (place.to(tl.int64) * WIDTH + start) + columns, mask, 0.0)
                total += row.to(tl.float32) * tl.load(weights + choice)
        if shared is not None:
            total += tl.load(shared + own + columns, mask, 0.0).to(tl.float32)
        tl.store(out + own + columns, total.to(out.dtype.element_ty), mask)


def _combine(
    rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None, counts: Any = None
) -> Tensor:
    (tokens, top_k), width = weights.shape, rows.shape[1]
    out, tile = rows.new_empty(tokens, width), min(_TILE, triton.next_power_of_2(width))
    given = (x if x is None else x.contiguous() for x in (rows, places, weights, shared))
    combine[on_vector_cores(tokens * triton.cdiv(width, tile))](
        *given, counts, out, tokens * top_k, top_k, width, tile
    )
    return out


def _answer_held(
    choices: Sequence[Tensor],
    run: Callable[[Tensor, Tensor], Tensor],
    held: range,
    experts: int,
    shared: Callable[[], Tensor] | None,
) -> Tensor:
    x, weights, chosen = choices
    # The operator leaves out the choices of other experts, and gives them the place -1.
    rows, places, counts, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x,
        chosen,
        active_num=chosen.numel(),
        expert_num=experts + 1,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[held.start, held.stop],
    )
    return _combine(run(rows, counts), places, weights, shared() if shared else None, counts)


@kernel(lambda a: 2 * a.x.nbytes + a.biases.nbytes * min(1, a.rows / a.EXPERTS) + 8 * a.EXPERTS)
def add_by_expert(
    x: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: int,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles, programs = (WIDTH + TILE - 1) // TILE, tl.num_programs(0)
    lines, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    # The tiles of all experts are dealt out in turn. This program's next is `turn` tiles on.
    start, turn = 0, tl.program_id(0)
    for expert in range(EXPERTS):
        count = tl.load(counts + expert).to(tl.int32)
        if count > 0:
            items = tl.cdiv(count, ROWS) * tiles
            for item in range(turn, items, programs):
                first, column = item // tiles * ROWS, item % tiles * TILE
                held = columns < WIDTH - column
                own, mask = (
                    (start + first).to(tl.int64) * WIDTH + column,
                    held & (lines < count - first),
                )
                bias = tl.load(biases + expert * WIDTH + column + columns, held, 0.0)
                y = tl.load(x + own + (lines * WIDTH + columns), mask, 0.0).to(tl.float32)
                y += bias.to(tl.float32)
                tl.store(out + own + (lines * WIDTH + columns), y.to(x.dtype.element_ty), mask)
            start += count
            turn = (turn + programs - items % programs) % programs


def _add_by_expert(x: Tensor, biases: Tensor, counts: Tensor) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    tile = min(_BIASED_COLUMNS, triton.next_power_of_2(width))
    items = (min(rows, len(counts)) + rows // _BIASED_ROWS) * triton.cdiv(width, tile)
    add_by_expert[on_vector_cores(items)](
        x.contiguous(), biases, counts, out, rows, len(counts), width, _BIASED_ROWS, tile
    )
    return out


def _in_halves(x: Tensor, *_: object) -> bool:
    return x.dtype in _HALVES and x.numel() > 0


KERNELS = [
    offer("vllm_cairn_moe.ops:route", _route, _takes_routing),
    offer("vllm_cairn_moe.ops:combine", _combine, _in_halves),
    offer("vllm_cairn_moe.ops:answer_held", _answer_held, lambda own, *_: _in_halves(own[0])),
    offer("vllm_cairn_moe.ops:add_by_expert", _add_by_expert, _in_halves),
]
