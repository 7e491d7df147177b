"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import CacheShape, PagedCache
from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_paged.examples import DECODE, empty_cache, step_over
from vllm_cairn_paged.ops import cache_write
from vllm_cairn_variants import ops

_TOKENS = 19
_STEPS = {"decode": DECODE, "mixed": ((200, 1), (0, 70), (120, 30))}


def _add(device: Device, heads: int = 6, width: int = 64) -> Callable[[], Tensor]:
    results, sinks = noise(device, _TOKENS, heads, width), noise(device, heads)
    lse = 2 * torch.randn(_TOKENS, heads)
    lse[-1] = torch.nan  # Padding.
    lse = lse.to(device.torch_device)

    def run() -> Tensor:
        ops.add_sinks(out := results.clone(), lse, sinks)
        return out

    return run


def _like(out: Tensor, *_: object) -> list[Example]:
    return [sized("add_sinks", _add, out.dtype, heads=out.shape[1], width=out.shape[2])]


def _attend(
    device: Device,
    step: str = "mixed",
    heads: tuple[int, int] = (6, 2),
    width: int = 64,
    window: int | None = None,
) -> Callable[[], Tensor]:
    dtype, spans = device.settings.dtype, _STEPS[step]
    cache = empty_cache(device, CacheShape(heads[1], width, width, dtype))
    for written in [(0, max(1, start)) for start, _ in spans], spans:
        tokens = step_over(cache, written).size
        cache_write(
            noise(device, tokens, heads[1], width), noise(device, tokens, heads[1], width), cache
        )
    shape = AttentionShape(*heads, width, width, 0.2, dtype, window)
    query, sinks = noise(device, tokens, heads[0], width), 3 * noise(device, heads[0])

    def run() -> Tensor:
        ops.attention_with_sinks(cache, shape, query, out := torch.empty_like(query), sinks)
        return out[:-1]

    return run


def _attend_like(_: PagedCache, shape: AttentionShape, query: Tensor, *__: object) -> list[Example]:
    sizes = {"heads": (query.shape[1], shape.kv_heads), "width": shape.key_width}
    like = partial(sized, "attention_with_sinks", _attend, query.dtype, **sizes)
    return [like(step=step, window=shape.window and 3) for step in _STEPS]


def _capped(
    device: Device, heads: tuple[int, int] = (6, 2), width: int = 64
) -> Callable[[], Tensor]:
    query, key, value = (noise(device, _TOKENS, count, width) for count in (*heads, heads[1]))

    def run() -> Tensor:
        out, lse = ops.capped_attention(query, key, value, 0.2, 1.5)
        return torch.cat([out.float(), lse[..., None] / 4], dim=-1)

    return run


def _capped_like(query: Tensor, key: Tensor, *_: object) -> list[Example]:
    heads = query.shape[1], key.shape[1]
    return [sized("capped_attention", _capped, query.dtype, heads=heads, width=key.shape[2])]


EXAMPLES = [
    Example("add_sinks", "with padding", _add),
    Example("attention_with_sinks", "mixed", _attend),
    Example("attention_with_sinks", "with a window", partial(_attend, step="decode", window=3)),
    Example("capped_attention", "grouped", _capped),
]
TRIALS = [
    Trial(ops.add_sinks, _like),
    Trial(ops.attention_with_sinks, _attend_like),
    Trial(ops.capped_attention, _capped_like),
]
