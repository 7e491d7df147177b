"""What `cairn check` runs, at DeepSeek's widths."""

from collections.abc import Callable
from functools import partial

import attrs
import torch
from torch import Tensor

from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_paged.examples import DECODE, Spans
from vllm_cairn_sparse import ops
from vllm_cairn_sparse.entries import store_entries
from vllm_cairn_sparse.examples import MIXED, filled_cache

Run = Callable[[], Tensor]
_COUNT = 24


def _store(rate: int, device: Device) -> Run:
    cache, tokens = filled_cache(device, MIXED, 128, rate=rate)
    x = noise(device, tokens, 1, 128)

    def run() -> Tensor:
        store_entries(x, cache)
        return cache.keys[1:].clone()

    return run


def _select(spans: Spans, rate: int, device: Device, shortlisted: bool = False) -> Run:
    cache, tokens = filled_cache(device, spans, 128, rate=rate)
    query, weights = noise(device, 2, tokens, 64, 128), noise(device, tokens, 64)
    out = query.new_empty(tokens, _COUNT, dtype=torch.int32)

    def run() -> Tensor:
        shortlist = None
        if shortlisted:
            shortlist = ops.Shortlist(out.new_empty(tokens, 5), 8, made_here=True)
            ops.select_entries(query[1], weights, cache, shortlist, out)
            shortlist = attrs.evolve(shortlist, made_here=False)
        ops.select_entries(query[0], weights, cache, shortlist, out)
        return out[:-1].float().sort().values.sin()  # So that one wrong number shows.

    return run


def _chosen(spans: Spans, rate: int, device: Device) -> Tensor:
    visible = [(n + 1) // rate for start, count in spans for n in range(start, start + count)]
    chosen = torch.full((len(visible) + 1, _COUNT), -1, dtype=torch.int32)
    for row, count in zip(chosen, visible, strict=False):
        row[:count] = torch.randperm(count)[:_COUNT]
    return chosen.to(device.torch_device)


def _latent(spans: Spans, heads: int, device: Device) -> Run:
    cache, tokens = filled_cache(device, spans, 512, 64)
    query, rotary = noise(device, tokens, heads, 512), noise(device, tokens, heads, 64)
    return partial(_attend, [ops.Source(cache, _chosen(spans, 1, device))], None, query, rotary)


def _compressed(rate: int, selects: bool, device: Device) -> Run:
    (recent, tokens), (cache, _) = (filled_cache(device, MIXED, 512, rate=r) for r in (1, rate))
    chosen = _chosen(MIXED, rate, device) if selects else None
    sources = [ops.Source(recent, window=19), ops.Source(cache, chosen)]
    sinks = 3 * noise(device, 20).float()
    return partial(_attend, sources, sinks, noise(device, tokens, 20, 512), None)


def _attend(
    sources: list[ops.Source], sinks: Tensor | None, query: Tensor, rotary: Tensor | None
) -> Tensor:
    ops.sparse_attention(sources, 0.08, sinks, query, rotary, out := torch.empty_like(query))
    return out[:-1]


EXAMPLES = [
    *(Example("store_entries", f"one in {rate}", partial(_store, rate)) for rate in (1, 4)),
    Example("select_entries", "decode", partial(_select, DECODE, 1)),
    Example("select_entries", "mixed", partial(_select, MIXED, 1)),
    Example("select_entries", "compressed", partial(_select, MIXED, 4)),
    Example("select_entries", "shortlisted", partial(_select, MIXED, 2, shortlisted=True)),
    Example("sparse_attention", "latents, decode", partial(_latent, DECODE, 16)),
    Example("sparse_attention", "latents, mixed, 12 heads", partial(_latent, MIXED, 12)),
    Example("sparse_attention", "a window and a choice", partial(_compressed, 4, True)),
    Example("sparse_attention", "a window and all entries", partial(_compressed, 32, False)),
]
