"""What `cairn check` runs."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import CacheShape, PagedCache
from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_paged import ops
from vllm_cairn_paged.examples import BLOCK, DECODE, Spans, empty_cache, step_over

_KV_HEADS = 2
_MIXED = (200, 1), (0, 70), (120, 30)


def _empty_cache(device: Device, width: int) -> PagedCache:
    return empty_cache(device, CacheShape(_KV_HEADS, width, width, device.settings.dtype))


def _step(device: Device, cache: PagedCache, spans: Spans) -> tuple[torch.Tensor, torch.Tensor]:
    """Index the rows and one of padding, and make up their keys and values."""
    view = step_over(cache, spans)
    both = noise(device, view.size, 2, _KV_HEADS, cache.keys.shape[3])
    return both[:, 0], both[:, 1]


def _write(device: Device) -> Callable[[], torch.Tensor]:
    cache = _empty_cache(device, 128)
    key, value = _step(device, cache, _MIXED)

    def run() -> torch.Tensor:
        ops.cache_write(key, value, cache)
        return torch.stack([cache.keys.flatten(0, 1), cache.values.flatten(0, 1)])[:, BLOCK:]

    return run


def _attend(
    spans: Spans,
    width: int,
    window: int | None,
    device: Device,
    weighed: bool = False,
    causal: bool = True,
) -> Callable[[], torch.Tensor]:
    shape = AttentionShape(
        6, _KV_HEADS, width, width, 0.2, device.settings.dtype, window, None, causal
    )
    cache = _empty_cache(device, width)
    ops.cache_write(*_step(device, cache, [(0, max(1, start)) for start, _ in spans]), cache)
    key, value = _step(device, cache, spans)
    ops.cache_write(key, value, cache)
    query = noise(device, len(key), shape.heads, width)

    def run() -> torch.Tensor:
        out = torch.empty_like(query)
        mass = out.new_empty(out.shape[:2], dtype=torch.float32) if weighed else None
        ops.paged_attention(cache, shape, query, out, mass)
        return out if mass is None else torch.cat([out.float(), mass[..., None]], dim=-1)[:-1]

    return run


def _span(width: int, kv_heads: int, causal: bool, device: Device) -> Callable[[], torch.Tensor]:
    query, key = noise(device, 19, 6, width), noise(device, 70, kv_heads, width)
    value = noise(device, 70, kv_heads, min(width, 128))

    def run() -> torch.Tensor:
        out, mass = ops.span_attention(query, key, value, 0.1, causal)
        return torch.cat([out.float(), mass[..., None]], dim=-1)

    return run


EXAMPLES = [
    Example("cache_write", "with padding", _write),
    *(
        Example("paged_attention", f"{name}, {case}", partial(_attend, spans, width, window))
        for name, spans in (("mixed", _MIXED), ("decode", DECODE))
        # In a window this short, one key too many or too few shows.
        for case, width, window in (
            ("width 128", 128, None),
            ("width 64", 64, None),
            ("width 192", 192, None),
            ("window of 3", 128, 3),
        )
    ),
    Example("paged_attention", "with its mass", partial(_attend, DECODE, 128, None, weighed=True)),
    Example("paged_attention", "not causal", partial(_attend, _MIXED, 64, None, causal=False)),
    Example("span_attention", "causal, latent widths", partial(_span, 192, 6, True)),
    Example("span_attention", "earlier tokens, latent widths", partial(_span, 192, 6, False)),
    Example("span_attention", "causal, grouped", partial(_span, 64, 2, True)),
]
