"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import CacheShape
from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_int8_cache import ops
from vllm_cairn_int8_cache.caches import Calibration, Int8Entries, Int8Heads
from vllm_cairn_int8_cache.examples import noisy_cache
from vllm_cairn_paged.examples import DECODE, step_over

Run = Callable[[], Tensor]

_STEPS = {
    "decode": DECODE,
    "short rows": ((120, 16), (0, 3), (9, 1)),
    "mixed": ((200, 1), (0, 70), (120, 30)),
}
_SCALES = "by token", "stored", "stored with offsets"
_LATENT = 512, 64
_SHORT_WINDOW = 3  # So that one key too many or too few shows.
_COUNT = 24
# A number halfway between two codes may get either, as a device divides.
_ONE_CODE = 1 / 120


def _cache(
    device: Device, content: Any, heads: int, widths: Sequence[int], scales: str, rate: int = 0
) -> Any:
    """With a `rate` it is one of sparse attention."""
    sizes: Any = heads, *widths, device.settings.dtype
    if not rate:
        return noisy_cache(device, content, CacheShape(*sizes), scales)
    from vllm_cairn_sparse.caches import SparseCache, TokenIndex

    shape = SparseCache(*sizes, compress_ratio=rate)  # type: ignore[misc]
    return noisy_cache(device, content, shape, scales, TokenIndex)


def _scales_of(calibration: object) -> str:
    if not isinstance(calibration, Calibration):
        return "by token"
    return "stored" if calibration.for_reading[1] is None else "stored with offsets"


def _with_lse(out: Tensor, lse: Tensor | None) -> Tensor:
    """Without padding. The lse is scaled to the results' size, which it would otherwise hide."""
    return (out if lse is None else torch.cat([out.float(), lse[..., None] / 4], dim=-1))[:-1]


def _write(
    device: Device, content: str, heads: int, widths: Sequence[int], scales: str, rate: int = 0
) -> Run:
    cache = _cache(device, content, heads, widths, scales, rate)
    tokens, each = step_over(cache, _STEPS["mixed"]).size, cache.keys.shape[1]
    key, value = noise(device, tokens, heads, sum(widths)).split(list(widths), dim=2)
    write: Any = ops.int8_cache_write if content == "heads" else ops.int8_store_entries
    places = torch.arange(128 // max(1, rate), len(cache.keys) * each).to(device.torch_device)

    def run() -> Tensor:
        write(key, value, cache)
        return torch.cat(cache.at(places // each, places % each), dim=2)

    return run


def _write_like(key: Tensor, value: Tensor, cache: Int8Heads | Int8Entries) -> list[Example]:
    sizes: dict[str, Any] = {"heads": key.shape[1], "widths": (key.shape[2], value.shape[2])}
    if isinstance(cache, Int8Heads):
        name, sizes["content"], scales = "int8_cache_write", "heads", _scales_of(cache.key_scales)
    else:
        name, scales = "int8_store_entries", _scales_of(cache.calibration)
        sizes["content"] = "latents" if cache.form.is_packed else "entries"
        sizes["rate"] = 0 if cache.form.is_packed else cache.index.block_size // cache.keys.shape[1]
    example = sized(name, _write, key.dtype, scales=scales, **sizes)
    return [attrs.evolve(example, tolerance=_ONE_CODE)]


def _attend(
    device: Device,
    step: str,
    scales: str = "by token",
    heads: tuple[int, int] = (6, 2),
    widths: tuple[int, int] = (128, 128),
    window: int | None = None,
    soft_cap: float | None = None,
    weighed: bool = False,
) -> Run:
    shape = AttentionShape(*heads, *widths, 0.2, device.settings.dtype, window, soft_cap)
    cache = _cache(device, "heads", shape.kv_heads, widths, scales)
    query = noise(device, step_over(cache, _STEPS[step]).size, shape.heads, shape.key_width)

    def run() -> Tensor:
        out = query.new_empty(*query.shape[:2], shape.value_width)
        lse = out.new_empty(out.shape[:2], dtype=torch.float32) if weighed else None
        ops.int8_paged_attention(cache, shape, query, out, lse)
        return _with_lse(out, lse)

    return run


def _attend_like(
    cache: Int8Heads, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> list[Example]:
    sizes = {
        "scales": max(map(_scales_of, (cache.key_scales, cache.value_scales))),
        "heads": (query.shape[1], shape.kv_heads),
        "widths": (shape.key_width, shape.value_width),
        "window": shape.window and min(shape.window, _SHORT_WINDOW),
        **{"soft_cap": shape.soft_cap, "weighed": lse is not None},
    }
    return [sized("int8_paged_attention", _attend, query.dtype, step=s, **sizes) for s in _STEPS]


def _absorbed(
    device: Device, heads: int, step: str, widths: Sequence[int] = _LATENT, weighed: bool = False
) -> Run:
    cache = _cache(device, "latents", 1, widths, "by token")
    tokens = step_over(cache, _STEPS[step]).size
    query, rotary = (noise(device, tokens, heads, width) for width in widths)

    def run() -> Tensor:
        out = torch.empty_like(query)
        lse = out.new_empty(out.shape[:2], dtype=torch.float32) if weighed else None
        ops.int8_latent_attention(cache, 0.08, query, rotary, out, lse)
        return _with_lse(out, lse)

    return run


def _absorbed_like(
    cache: Int8Entries, scale: float, query: Tensor, rotary: Tensor, out: Tensor, lse: Tensor | None
) -> list[Example]:
    sizes = {"heads": query.shape[1], "widths": (query.shape[2], rotary.shape[2])}
    like = partial(sized, "int8_latent_attention", _absorbed, query.dtype, **sizes)
    return [like(step=step, weighed=lse is not None) for step in ("decode", "short rows")]


def _select(
    device: Device,
    step: str,
    queries: Sequence[int] = (64, 128),
    rate: int = 1,
    count: int = _COUNT,
) -> Run:
    from vllm_cairn_sparse.entries import gather_from

    cache = _cache(device, "index keys", 1, (queries[1], 0), "by token", rate)
    tokens = step_over(cache, _STEPS[step]).size
    query, weights = noise(device, tokens, *queries), noise(device, tokens, queries[0])
    out = query.new_empty(tokens, count, dtype=torch.int32)

    def run() -> Tensor:
        ops.int8_select_entries(query, weights, cache, None, out)
        # Their scores, since rounding may choose another of two entries that nearly tie.
        keys, _ = gather_from(cache, cache.index.rows[:tokens], out)
        return ((query.float() @ keys.mT).relu() * weights[..., None]).sum(1).sort().values[:-1]

    return run


def _select_like(
    query: Tensor, weights: Tensor, cache: Int8Entries, _: object, out: Tensor
) -> list[Example]:
    sizes = {"queries": (*query.shape[1:],), "rate": cache.index.block_size // cache.keys.shape[1]}
    like = partial(sized, "int8_select_entries", _select, query.dtype, **sizes)
    # The model's own count may well take all of so few entries. A kernel may round the queries.
    made = like(step="decode", count=out.shape[1]), like(step="mixed", count=_COUNT)
    return [attrs.evolve(each, tolerance=2 * _ONE_CODE) for each in made]


def _sparse(
    device: Device,
    heads: int,
    content: str = "latents",
    widths: Sequence[int] = _LATENT,
    count: int = _COUNT,
) -> Run:
    from vllm_cairn_sparse.ops import Source

    cache, spans = _cache(device, content, 1, widths, "by token", 1), _STEPS["mixed"]
    chosen = torch.full((step_over(cache, spans).size, count), -1, dtype=torch.int32)
    visible = (n + 1 for start, size in spans for n in range(start, start + size))
    for row, size in zip(chosen, visible, strict=False):
        row[: min(size, count)] = torch.randperm(size)[:count]
    sources = [Source(cache, chosen.to(device.torch_device))]
    query, rotary = (noise(device, len(chosen), heads, width) for width in widths)

    def run() -> Tensor:
        out = torch.empty_like(query)
        ops.int8_sparse_attention(sources, 0.08, None, query, rotary if widths[1] else None, out)
        return out[:-1]

    return run


def _sparse_like(
    sources: Sequence[Any], scale: float, sinks: object, query: Tensor, *_: object
) -> list[Example]:
    source = next(each for each in sources if isinstance(each.cache, Int8Entries))
    form, most = source.cache.form, _COUNT if source.chosen is None else source.chosen.shape[1]
    sizes = {"heads": query.shape[1], "widths": (form.width, form.rotary_width)}
    like = partial(sized, "int8_sparse_attention", _sparse, query.dtype, **sizes)
    content = "latents" if form.is_packed else "entries"
    return [like(content=content, count=count) for count in dict.fromkeys([most, _COUNT])]


def _writing(case: str, content: str, heads: int, widths: Sequence[int], *others: Any) -> Example:
    def prepare(device: Device) -> Run:
        return _write(device, content, heads, widths, *others)

    name = "int8_cache_write" if content == "heads" else "int8_store_entries"
    return Example(name, case, prepare, tolerance=_ONE_CODE)


def _attending(case: str, step: str, **others: Any) -> Example:
    return Example("int8_paged_attention", case, partial(_attend, step=step, **others))


EXAMPLES = [
    *(_writing(f"scales {each}", "heads", 2, (128, 128), each) for each in _SCALES),
    *(_attending(f"{s}, scales {each}", s, scales=each) for s in _STEPS for each in _SCALES),
    *(_attending(f"{s}, window of {_SHORT_WINDOW}", s, window=_SHORT_WINDOW) for s in _STEPS),
    _attending("width 64, with its LSE", "decode", widths=(64, 64), weighed=True),
    *(_writing(f"latents, scales {each}", "latents", 1, _LATENT, each) for each in _SCALES[:2]),
]
if find_spec("vllm_cairn_mla"):
    EXAMPLES += [
        Example("int8_latent_attention", step, partial(_absorbed, heads=heads, step=step))
        for step, heads in (("decode", 16), ("short rows", 12))
    ]
if find_spec("vllm_cairn_sparse"):
    EXAMPLES += [
        *(_writing(f"one in {n}", "entries", 1, (128, 0), "by token", n) for n in (1, 4)),
        *(
            Example("int8_select_entries", s, partial(_select, step=s), tolerance=2 * _ONE_CODE)
            for s in ("decode", "mixed")
        ),
        Example("int8_sparse_attention", "latents, 12 heads", partial(_sparse, heads=12)),
    ]

TRIALS = [
    Trial(ops.int8_cache_write, _write_like),
    Trial(ops.int8_paged_attention, _attend_like),
    Trial(ops.int8_store_entries, _write_like),
    Trial(ops.int8_latent_attention, _absorbed_like),
    Trial(ops.int8_select_entries, _select_like),
    Trial(ops.int8_sparse_attention, _sparse_like),
]
