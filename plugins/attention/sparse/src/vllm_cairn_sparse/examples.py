"""Filled caches, for examples and tests of operations."""

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import noise
from vllm_cairn.device import Device
from vllm_cairn_paged.examples import Spans, empty_cache, step_over
from vllm_cairn_sparse.caches import SparseCache, TokenIndex

__all__ = ["MIXED", "filled_cache"]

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
