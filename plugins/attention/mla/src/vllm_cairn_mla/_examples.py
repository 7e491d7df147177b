"""What a start-up trial runs, and `cairn check` at DeepSeek's widths."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vllm_cairn.caches import CacheShape, PagedCache
from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn.step import Batch
from vllm_cairn_mla import ops
from vllm_cairn_paged.examples import BLOCK, DECODE, Spans, empty_cache, step_over
from vllm_cairn_paged.ops import cache_write

Run = Callable[[], Tensor]

_HIDDEN, _QUERY_RANK, _LATENT, _PLAIN, _ROTARY = 6144, 1536, 512, 128, 64
_STEPS = {"decode": DECODE, "short rows": ((120, 16), (0, 3), (9, 1))}


def _filled_cache(device: Device, spans: Spans, widths: Sequence[int]) -> tuple[PagedCache, Batch]:
    latent, rotary = widths
    cache = empty_cache(device, CacheShape(1, latent, rotary, device.settings.dtype))
    size = step_over(cache, [(0, start + count) for start, count in spans]).size
    cache_write(noise(device, size, 1, latent), noise(device, size, 1, rotary), cache)
    return cache, step_over(cache, spans)


def _attend(
    device: Device,
    heads: int,
    step: str = "decode",
    widths: Sequence[int] = (_LATENT, _ROTARY),
    weighed: bool = False,
) -> Run:
    cache, view = _filled_cache(device, _STEPS[step], widths)
    query, rotary = (noise(device, view.size, heads, width) for width in widths)

    def run() -> Tensor:
        out = torch.empty_like(query)
        lse = out.new_empty(out.shape[:2], dtype=torch.float32) if weighed else None
        ops.latent_attention(cache, 0.08, query, rotary, out, lse)
        return (out if lse is None else torch.cat([out.float(), lse[..., None] / 2], dim=-1))[:-1]

    return run


def _attend_like(
    cache: PagedCache, scale: float, query: Tensor, rotary: Tensor, out: Tensor, lse: Tensor | None
) -> list[Example]:
    sizes = {"heads": query.shape[1], "widths": (query.shape[2], rotary.shape[2])}
    like = partial(sized, "latent_attention", _attend, query.dtype, **sizes)
    return [like(step=step, weighed=lse is not None) for step in _STEPS]


def _per_head(device: Device, shape: Sequence[int] = (6, _LATENT, _PLAIN)) -> Run:
    heads, rows, columns = shape
    weight = ops.pack_heads(noise(device, *shape))
    x, out = noise(device, 9, heads, columns + _ROTARY), noise(device, 9, heads, rows)

    def run() -> Tensor:
        ops.per_head(x[..., :columns], weight, out)
        return out

    return run


def _heads_like(stack: Tensor) -> list[Example]:
    return [sized("pack_heads", _per_head, stack.dtype, shape=tuple(stack.shape))]


def _preprocess(
    device: Device,
    heads: int = 2,
    widths: Sequence[int] = (_HIDDEN, _QUERY_RANK, _PLAIN, _LATENT, _ROTARY),
) -> Run:
    width, rank, plain_width, latent, rotary = widths
    cache, view = _filled_cache(device, DECODE, (latent, rotary))
    phases = 7 * torch.rand(256, rotary // 2)
    angles = torch.cat([phases.cos(), phases.sin()], dim=1).to(device.settings.dtype)
    plain = ops.Projections(
        query_down=noise(device, rank, width) / 64,
        query_scale=noise(device, rank),
        query_up=noise(device, heads * (plain_width + rotary), rank) / 32,
        latent_down=noise(device, latent + rotary, width) / 64,
        latent_scale=noise(device, latent),
        key_up=noise(device, heads, plain_width, latent) / 8,
        angles=angles.to(device.torch_device),
        epsilon=1e-6,
    )
    projections = ops.fuse_projections(plain) or plain
    hidden, positions = noise(device, view.size, width), device.upload(view.positions)

    def run() -> Tensor:
        queries = ops.preprocess(hidden, positions, projections, cache)
        parts = [*queries, cache.keys.flatten(0, 1)[BLOCK:], cache.values.flatten(0, 1)[BLOCK:]]
        # Long rows multiply by the same matrices, one by one.
        for matrix in projections.query_down, projections.query_up, projections.latent_down:
            parts.append(projections.product(hidden[:, : matrix.shape[1]], matrix))
        return torch.cat([part.flatten() for part in parts])

    return run


def _projections_like(plain: ops.Projections) -> list[Example]:
    (rank, hidden), (heads, *others) = plain.query_down.shape, plain.key_up.shape
    widths = hidden, rank, *others, plain.angles.shape[1]
    return [sized("fuse_projections", _preprocess, plain.key_up.dtype, heads=heads, widths=widths)]


EXAMPLES = [
    Example("per_head", "a slice of each head", _per_head),
    Example("latent_attention", "decode, 16 heads", partial(_attend, heads=16)),
    Example("latent_attention", "decode, 12 heads", partial(_attend, heads=12)),
    Example("latent_attention", "short rows", partial(_attend, heads=4, step="short rows")),
    Example("latent_attention", "with its LSE", partial(_attend, heads=12, weighed=True)),
    Example("preprocess", "decode", _preprocess),
]

TRIALS = [
    Trial(ops.pack_heads, _heads_like, readers=(ops.per_head,)),
    Trial(ops.latent_attention, _attend_like),
    Trial(ops.fuse_projections, _projections_like, readers=(ops.preprocess,)),
]
