"""What `cairn check` runs, at DeepSeek's widths."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_cairn.caches import CacheShape, PagedCache
from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn.step import Batch
from vllm_cairn_mla import ops
from vllm_cairn_paged.examples import BLOCK, DECODE, Spans, empty_cache, step_over
from vllm_cairn_paged.ops import cache_write

_HIDDEN, _QUERY_RANK, _LATENT, _PLAIN, _ROTARY = 6144, 1536, 512, 128, 64


def _filled_cache(device: Device, spans: Spans) -> tuple[PagedCache, Batch]:
    cache = empty_cache(device, CacheShape(1, _LATENT, _ROTARY, device.settings.dtype))
    size = step_over(cache, [(0, start + count) for start, count in spans]).size
    cache_write(noise(device, size, 1, _LATENT), noise(device, size, 1, _ROTARY), cache)
    return cache, step_over(cache, spans)


def _attend(
    heads: int, spans: Spans, device: Device, weighed: bool = False
) -> Callable[[], torch.Tensor]:
    cache, view = _filled_cache(device, spans)
    query, rotary = (noise(device, view.size, heads, width) for width in (_LATENT, _ROTARY))

    def run() -> torch.Tensor:
        out = torch.empty_like(query)
        mass = out.new_empty(out.shape[:2], dtype=torch.float32) if weighed else None
        ops.latent_attention(cache, 0.08, query, rotary, out, mass)
        return out if mass is None else torch.cat([out.float(), mass[..., None]], dim=-1)[:-1]

    return run


def _per_head(device: Device) -> Callable[[], torch.Tensor]:
    weight = ops.pack_heads(noise(device, 6, _LATENT, _PLAIN))
    x, out = noise(device, 9, 6, _PLAIN + _ROTARY), noise(device, 9, 6, _LATENT)

    def run() -> torch.Tensor:
        ops.per_head(x[..., :_PLAIN], weight, out)
        return out

    return run


def _preprocess(device: Device) -> Callable[[], torch.Tensor]:
    cache, view = _filled_cache(device, DECODE)
    phases = 7 * torch.rand(256, _ROTARY // 2)
    angles = torch.cat([phases.cos(), phases.sin()], dim=1).to(device.settings.dtype)
    plain = ops.Projections(
        query_down=noise(device, _QUERY_RANK, _HIDDEN) / 64,
        query_scale=noise(device, _QUERY_RANK),
        query_up=noise(device, 2 * (_PLAIN + _ROTARY), _QUERY_RANK) / 32,
        latent_down=noise(device, _LATENT + _ROTARY, _HIDDEN) / 64,
        latent_scale=noise(device, _LATENT),
        key_up=noise(device, 2, _PLAIN, _LATENT) / 8,
        angles=angles.to(device.torch_device),
        epsilon=1e-6,
    )
    projections = ops.fuse_projections(plain) or plain
    hidden, positions = noise(device, view.size, _HIDDEN), device.upload(view.positions)

    def run() -> torch.Tensor:
        queries = ops.preprocess(hidden, positions, projections, cache)
        parts = *queries, cache.keys.flatten(0, 1)[BLOCK:], cache.values.flatten(0, 1)[BLOCK:]
        return torch.cat([part.flatten() for part in parts])

    return run


EXAMPLES = [
    Example("per_head", "a slice of each head", _per_head),
    Example("latent_attention", "decode, 16 heads", partial(_attend, 16, DECODE)),
    Example("latent_attention", "decode, 12 heads", partial(_attend, 12, DECODE)),
    Example("latent_attention", "short rows", partial(_attend, 4, ((120, 16), (0, 3), (9, 1)))),
    Example("latent_attention", "with its mass", partial(_attend, 12, DECODE, weighed=True)),
    Example("preprocess", "decode", _preprocess),
]
