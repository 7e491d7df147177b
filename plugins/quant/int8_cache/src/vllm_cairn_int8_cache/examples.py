"""Small int8 caches full of noise, for examples and tests of operations."""

from typing import Any

import torch
from torch import Tensor

from vllm_cairn.caches import CacheShape
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex
from vllm_cairn_int8_cache._codings import coding_for
from vllm_cairn_int8_cache._kind import Int8Shape, lay_out
from vllm_cairn_int8_cache.caches import Calibration, Int8Heads
from vllm_cairn_paged.coding import Content
from vllm_cairn_paged.examples import BLOCK, empty_cache

__all__ = ["noisy_cache"]

_BLOCKS = 7


def noisy_cache(
    device: Device,
    content: Content,
    shape: CacheShape,
    scales: str = "by token",
    index_class: type[PageIndex] = PageIndex,
) -> Any:
    """One for the floats' `shape`, with the blocks that `step_over` uses.

    Its `scales` are "by token", "stored" or "stored with offsets". All is drawn on the host.
    """
    coding, dtype = coding_for(content, shape, scales != "by token"), shape.dtype

    def calibration(width: int) -> Calibration:
        drawn = _scales(shape.heads, width if content == "heads" else 1).to(dtype)
        offsets = torch.randint(-20, 20, (shape.heads, width)) * (scales != "stored")
        return Calibration.of(drawn.expand(-1, width), offsets, dtype, device.torch_device)

    if coding.is_calibrated:
        widths = (shape.key_width, shape.value_width)[: 1 + (content == "heads")]
        coding.calibrations = tuple(map(calibration, widths))
    spec: Any = coding.spec(shape)
    if isinstance(spec, Int8Shape):
        layout = device.cache_layout(spec.codes, BLOCK)
        index = index_class(device, 0, BLOCK, layout.block_size)
        memory = device.allocate(_BLOCKS * BLOCK * spec.token_bytes)
        cache: Any = coding.over(lay_out(memory, spec, layout, index))
    else:
        cache = coding.over(empty_cache(device, spec, index_class, spec.compress_ratio))
    for plane, drawn in _drawn(cache):
        plane.copy_(drawn.to(device.torch_device))
    return cache


def _drawn(cache: Any) -> list[tuple[Tensor, Tensor]]:
    if isinstance(cache, Int8Heads):
        scales = (each for _, each in cache.planes if isinstance(each, Tensor))
        pairs = [(codes, _codes(*codes.shape)) for codes, _ in cache.planes]
        return pairs + [(each, _scales(*each.shape)) for each in scales]
    form, places = cache.form, cache.keys.shape[:3]
    rotary = torch.randn(*places, form.rotary_width).to(form.dtype)
    parts = form.joined(_codes(*places, form.width), _scales(*places, form.tiles), rotary)
    return list(zip(cache.planes, parts, strict=True))


def _codes(*shape: int) -> Tensor:
    return (40 * torch.randn(shape)).round().clamp(-128, 127).to(torch.int8)


def _scales(*shape: int) -> Tensor:
    return (0.5 + torch.rand(shape)) / 40
