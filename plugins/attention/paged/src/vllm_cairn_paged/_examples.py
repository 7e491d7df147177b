"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import CacheShape, PagedCache
from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_paged import ops
from vllm_cairn_paged.examples import BLOCK, DECODE, Spans, empty_cache, step_over

Run = Callable[[], Tensor]

_MIXED = (200, 1), (0, 70), (120, 30)
_STEPS = {"mixed": _MIXED, "decode": DECODE}
_SHORT_WINDOW = 3  # So that one key too many or too few shows.


def _empty_cache(device: Device, kv_heads: int, widths: tuple[int, int]) -> PagedCache:
    return empty_cache(device, CacheShape(kv_heads, *widths, device.settings.dtype))


def _step(device: Device, cache: PagedCache, spans: Spans) -> Sequence[Tensor]:
    """Index the rows and one of padding, and make up their keys and values."""
    view, parts = step_over(cache, spans), (cache.keys[0, 0], cache.values[0, 0])
    both = noise(device, view.size, sum(each.numel() for each in parts))
    halves = both.tensor_split([parts[0].numel()], dim=1)  # As a projection leaves them.
    return [half.unflatten(1, part.shape) for half, part in zip(halves, parts, strict=True)]


def _write(device: Device, kv_heads: int = 2, widths: tuple[int, int] = (128, 128)) -> Run:
    cache = _empty_cache(device, kv_heads, widths)
    key, value = _step(device, cache, _MIXED)

    def run() -> Tensor:
        ops.cache_write(key, value, cache)
        return torch.cat([cache.keys, cache.values], dim=3).flatten(0, 1)[BLOCK:]

    return run


def _write_like(key: Tensor, value: Tensor, cache: PagedCache) -> list[Example]:
    widths = key.shape[2], value.shape[2]
    return [sized("cache_write", _write, key.dtype, kv_heads=key.shape[1], widths=widths)]


def _attend(
    device: Device,
    step: str,
    widths: tuple[int, int],
    heads: tuple[int, int] = (6, 2),
    window: int | None = None,
    soft_cap: float | None = None,
    causal: bool = True,
    weighed: bool = False,
    sloped: bool = False,
    chunk: int | None = None,
) -> Run:
    slopes = tuple(0.5 ** (1 + head % 8) for head in range(heads[0])) if sloped else None
    plain = *heads, *widths, 0.2, device.settings.dtype, window, soft_cap, causal
    shape = AttentionShape(*plain, alibi_slopes=slopes, chunk=chunk)
    cache, spans = _empty_cache(device, shape.kv_heads, widths), _STEPS[step]
    for written in [(0, max(1, start)) for start, _ in spans], spans:
        key, value = _step(device, cache, written)
        ops.cache_write(key, value, cache)
    query = noise(device, len(key), shape.heads, shape.key_width)

    def run() -> Tensor:
        out = query.new_empty(*query.shape[:2], shape.value_width)
        lse = out.new_empty(out.shape[:2], dtype=torch.float32) if weighed else None
        ops.paged_attention(cache, shape, query, out, lse)
        # Scaled to the results' size, which it would otherwise hide.
        return (out if lse is None else torch.cat([out.float(), lse[..., None] / 4], dim=-1))[:-1]

    return run


def _attend_like(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> list[Example]:
    sizes = {
        "heads": (query.shape[1], shape.kv_heads),
        "widths": (shape.key_width, shape.value_width),
        "window": shape.window and min(shape.window, _SHORT_WINDOW),
        **{"soft_cap": shape.soft_cap, "causal": shape.causal, "weighed": lse is not None},
        **{"sloped": bool(shape.alibi_slopes), "chunk": shape.chunk and _SHORT_WINDOW},
    }
    return [sized("paged_attention", _attend, query.dtype, step=step, **sizes) for step in _STEPS]


def _span(device: Device, heads: tuple[int, int], widths: tuple[int, int], causal: bool) -> Run:
    query, key = noise(device, 19, heads[0], widths[0]), noise(device, 70, heads[1], widths[0])
    value = noise(device, 70, heads[1], widths[1])

    def run() -> Tensor:
        out, lse = ops.attention_with_lse(query, key, value, 0.1, causal)
        return torch.cat([out.float(), lse[..., None] / 4], dim=-1)

    return run


def _span_like(
    name: str, prepare: Callable[..., Run], query: Tensor, key: Tensor, value: Tensor, *_: object
) -> list[Example]:
    sizes = {"heads": (query.shape[1], key.shape[1]), "widths": (key.shape[2], value.shape[2])}
    like = partial(sized, name, prepare, query.dtype, **sizes)
    return [like(causal=True), like(causal=False)]


def _runs(device: Device, heads: tuple[int, int], widths: tuple[int, int], causal: bool) -> Run:
    runs = (19, 70), (1, 1), (33, 33)
    query, key = noise(device, 53, heads[0], widths[0]), noise(device, 104, heads[1], widths[0])
    value = noise(device, 104, heads[1], widths[1])

    def run() -> Tensor:
        out, lse = ops.attention_by_runs(query, key, value, 0.1, causal, runs)
        return torch.cat([out.float(), lse[..., None] / 4], dim=-1)

    return run


def _attention(case: str, step: str, width: int = 128, **others: Any) -> Example:
    prepare = partial(_attend, step=step, widths=(width, width), **others)
    return Example("paged_attention", case, prepare)


def _spanning(case: str, kv_heads: int, widths: tuple[int, int], causal: bool) -> Example:
    prepare = partial(_span, heads=(6, kv_heads), widths=widths, causal=causal)
    return Example("attention_with_lse", case, prepare)


EXAMPLES = [
    Example("cache_write", "with padding", _write),
    *(_attention(f"{s}, width {w}", s, w) for s in _STEPS for w in (64, 128, 192, 256)),
    *(_attention(f"{s}, window of {_SHORT_WINDOW}", s, window=_SHORT_WINDOW) for s in _STEPS),
    _attention("with its LSE", "decode", weighed=True),
    _attention("not causal", "mixed", 64, causal=False),
    _attention("not causal, with a window", "mixed", 64, causal=False, window=_SHORT_WINDOW),
    _spanning("causal, latent widths", 6, (192, 128), True),
    _spanning("earlier tokens, latent widths", 6, (192, 128), False),
    _spanning("causal, grouped", 2, (64, 64), True),
    Example(
        "attention_by_runs",
        "three prompts, latent widths",
        partial(_runs, heads=(16, 16), widths=(192, 128), causal=True),
    ),
]

TRIALS = [
    Trial(ops.cache_write, _write_like),
    Trial(ops.paged_attention, _attend_like),
    Trial(ops.attention_with_lse, partial(_span_like, "attention_with_lse", _span)),
    Trial(ops.attention_by_runs, partial(_span_like, "attention_by_runs", _runs)),
]
