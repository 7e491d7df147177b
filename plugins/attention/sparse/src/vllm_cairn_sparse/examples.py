"""Filled caches, for examples and tests of operations."""

from collections.abc import Sequence

import torch

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import noise
from vllm_cairn.device import Device
from vllm_cairn_paged.examples import Spans, empty_cache, step_over
from vllm_cairn_sparse.caches import SparseCache, TokenIndex
from vllm_cairn_sparse.ops import Source

__all__ = ["MIXED", "filled_cache", "filled_source"]

MIXED: Spans = (200, 1), (0, 37), (120, 30)


def filled_cache(
    device: Device, spans: Spans, width: int, value_width: int = 0, rate: int = 1
) -> tuple[PagedCache, int]:
    """A cache full of noise, indexed for these rows and one of padding, and their tokens."""
    shape = SparseCache(1, width, value_width, device.settings.dtype, compress_ratio=rate)
    cache = empty_cache(device, shape, TokenIndex, rate)
    for part in cache.keys, cache.values:
        part.copy_(noise(device, *part.shape))
    return cache, step_over(cache, spans).size


def filled_source(
    device: Device, spans: Spans, widths: Sequence[int], rate: int, count: int, window: int | None
) -> Source:
    """Over such a cache, with `count` entries chosen at random, or else with the `window`."""
    cache, _ = filled_cache(device, spans, widths[0], widths[1], rate)
    if not count:
        return Source(cache, window=window)
    visible = [(n + 1) // rate for start, size in spans for n in range(start, start + size)]
    chosen = torch.full((len(visible) + 1, count), -1, dtype=torch.int32)
    for row, size in zip(chosen, visible, strict=False):
        row[: min(size, count)] = torch.randperm(size)[:count]
    return Source(cache, chosen.to(device.torch_device))
