"""What a start-up trial runs, and `cairn check` at DeepSeek's widths."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import attrs
import numpy as np
import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_paged.examples import DECODE
from vllm_cairn_sparse import ops
from vllm_cairn_sparse.entries import (
    LayerNorm,
    compress_ratio_of,
    gather,
    index_of,
    keep_index_keys,
    store_entries,
)
from vllm_cairn_sparse.examples import MIXED, filled_cache, filled_source

Run = Callable[[], Tensor]
_COUNT = 24
_STEPS = {"decode": DECODE, "mixed": MIXED}


def _store(device: Device, rate: int, width: int = 128) -> Run:
    cache, tokens = filled_cache(device, MIXED, width, rate=rate)
    x = noise(device, tokens, 1, width)

    def run() -> Tensor:
        store_entries(x, cache)
        return cache.keys[1:].clone()

    return run


def _store_like(x: Tensor, cache: PagedCache) -> list[Example]:
    sizes = {"rate": compress_ratio_of(cache), "width": x.shape[2]}
    return [sized("store_entries", _store, x.dtype, **sizes)]


def _keep(device: Device, adjacent: bool, width: int = 128, span: int = 64) -> Run:
    cache, tokens = filled_cache(device, MIXED, width)
    x = (1 + 3 * noise(device, tokens, 1, width + 64))[..., :width]
    norm = LayerNorm(1 + noise(device, width).float() / 4, noise(device, width).float(), 1e-6)
    positions, angles = device.upload(np.arange(tokens) * 2), noise(device, 2 * tokens, span)

    def run() -> Tensor:
        keep_index_keys(x, norm, positions, angles.clamp(-1, 1), adjacent, cache)
        return cache.keys[1:].clone()

    return run


def _keep_like(
    x: Tensor, _: LayerNorm, __: Tensor, angles: Tensor, adjacent: bool, cache: PagedCache
) -> list[Example]:
    sizes = {"adjacent": adjacent, "width": x.shape[2], "span": angles.shape[1]}
    return [sized("keep_index_keys", _keep, x.dtype, **sizes)]


def _select(
    device: Device,
    step: str = "mixed",
    rate: int = 1,
    queries: Sequence[int] = (64, 128),
    count: int = _COUNT,
    shortlisted: bool = False,
) -> Run:
    cache, tokens = filled_cache(device, _STEPS[step], queries[1], rate=rate)
    query, weights = noise(device, 2, tokens, *queries), noise(device, tokens, queries[0])
    out, index = query.new_empty(tokens, count, dtype=torch.int32), index_of(cache)

    def run() -> Tensor:
        shortlist = None
        if shortlisted:
            shortlist = ops.Shortlist(out.new_empty(tokens, 5), 8, made_here=True)
            ops.select_entries(query[1], weights, cache, shortlist, out)
            shortlist = attrs.evolve(shortlist, made_here=False)
        ops.select_entries(query[0], weights, cache, shortlist, out)
        # Their scores, since rounding may choose another of two entries that nearly tie.
        entries = gather(cache.keys, index, index.rows[:tokens], out)
        scores = ((query[0].float() @ entries.mT).relu() * weights[..., None]).sum(1)
        return scores.sort().values[:-1]

    return run


def _select_like(
    query: Tensor, weights: Tensor, cache: PagedCache, shortlist: ops.Shortlist | None, out: Tensor
) -> list[Example]:
    sizes = {"rate": compress_ratio_of(cache), "queries": tuple(query.shape[1:])}
    like = partial(sized, "select_entries", _select, query.dtype, **sizes)
    # The model's own count may well take all of so few entries.
    counts = {"decode": out.shape[1], "mixed": _COUNT}
    return [like(step=step, count=n, shortlisted=bool(shortlist)) for step, n in counts.items()]


def _select_blocks(
    device: Device, step: str = "mixed", queries: Sequence[int] = (2, 128), size: int = 16
) -> Run:
    cache, tokens = filled_cache(device, _STEPS[step], queries[1])
    query, index = noise(device, tokens, *queries), index_of(cache)
    out = query.new_empty(queries[0], tokens, 3, dtype=torch.int32)

    def run() -> Tensor:
        ops.select_blocks(query, cache, size, out)
        peaks = []  # Rounding may choose another of two blocks that nearly tie.
        for head, blocks in enumerate(out):
            numbers = (blocks[..., None] * size + torch.arange(size, device=out.device)).flatten(1)
            numbers = numbers.masked_fill(numbers >= index.seen[:tokens, None], -1)
            entries = gather(cache.keys, index, index.rows[:tokens], numbers)
            peaks.append((entries @ query[:, head, :, None].float()).view(tokens, -1, size).amax(2))
        return torch.stack(peaks, dim=1).sort().values[:-1]

    return run


def _blocks_like(query: Tensor, cache: PagedCache, size: int, out: Tensor) -> list[Example]:
    like = partial(sized, "select_blocks", _select_blocks, query.dtype, queries=query.shape[1:])
    return [like(step=step, size=min(size, 16)) for step in _STEPS]


def _attend(
    device: Device,
    heads: int,
    sources: Sequence[tuple[int, int, int | None]] = ((1, _COUNT, None),),
    step: str = "mixed",
    widths: Sequence[int] = (512, 64),
    sinks: bool = False,
    weighed: bool = False,
) -> Run:
    """Each of the `sources` is a rate, the number of entries chosen, and a window."""
    made = [filled_source(device, _STEPS[step], widths, *each) for each in sources]
    tokens = made[0].cache.index.host_query_starts[-1]
    query, rotary = (noise(device, tokens, heads, width) for width in widths)
    scores = 3 * noise(device, heads).float() if sinks else None

    def run() -> Tensor:
        out = torch.empty_like(query)
        lse = out.new_empty(out.shape[:2], dtype=torch.float32) if weighed else None
        ops.sparse_attention(made, 0.08, scores, query, rotary if widths[1] else None, out, lse)
        return (out if lse is None else torch.cat([out.float(), lse[..., None] / 2], dim=-1))[:-1]

    return run


def _attend_like(
    sources: Sequence[ops.Source],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> list[Example]:
    def choosing(most: int) -> Example:
        counts = (0 if s.chosen is None else min(most, s.chosen.shape[1]) for s in sources)
        own = [
            (compress_ratio_of(s.cache), n, s.window) for s, n in zip(sources, counts, strict=True)
        ]
        widths = query.shape[2], 0 if rotary is None else rotary.shape[2]
        sizes = {"sources": own, "widths": widths, "heads": query.shape[1]}
        sizes |= {"sinks": sinks is not None, "weighed": lse is not None}
        return sized("sparse_attention", _attend, query.dtype, **sizes)

    # The model's own count may well take all of so few entries, and the choice would not matter.
    return [choosing(sys.maxsize), choosing(_COUNT)]


def _compressed(case: str, rate: int, count: int) -> Example:
    sources = (1, 0, 19), (rate, count, None)
    prepare = partial(_attend, heads=20, sources=sources, widths=(512, 0), sinks=True)
    return Example("sparse_attention", case, prepare)


EXAMPLES = [
    *(Example("store_entries", f"one in {rate}", partial(_store, rate=rate)) for rate in (1, 4)),
    Example("keep_index_keys", "in halves", partial(_keep, adjacent=False)),
    Example("keep_index_keys", "in pairs", partial(_keep, adjacent=True)),
    *(Example("select_entries", step, partial(_select, step=step)) for step in _STEPS),
    Example("select_entries", "compressed", partial(_select, rate=4)),
    Example("select_entries", "shortlisted", partial(_select, rate=2, shortlisted=True)),
    *(Example("select_blocks", step, partial(_select_blocks, step=step)) for step in _STEPS),
    Example("sparse_attention", "latents, decode", partial(_attend, heads=16, step="decode")),
    Example("sparse_attention", "latents, mixed, 12 heads", partial(_attend, heads=12)),
    Example("sparse_attention", "with its LSE", partial(_attend, heads=12, weighed=True)),
    _compressed("a window and a choice", 4, _COUNT),
    _compressed("a window and all entries", 32, 0),
]

TRIALS = [
    Trial(store_entries, _store_like),
    Trial(keep_index_keys, _keep_like),
    Trial(ops.select_blocks, _blocks_like),
    Trial(ops.select_entries, _select_like),
    Trial(ops.sparse_attention, _attend_like),
]
