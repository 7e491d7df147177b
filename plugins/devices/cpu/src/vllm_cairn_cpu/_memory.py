"""Large, long-lived allocations."""

import contextlib
import mmap
import weakref
from collections.abc import Callable

import torch

_CACHE_LINE = 64
_SHELF_BYTES = 64 << 20


def _map(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages spare the TLB when each step streams through all the weights.
    with contextlib.suppress(OSError):  # The kernel may be built without them.
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


def allocate(size: int) -> torch.Tensor:
    """Zeroed bytes that take memory only once they are written."""
    return torch.frombuffer(_map(max(size, 1)), dtype=torch.uint8)[:size]


class _Shelf:
    """A region that small matrices share, which is freed with the last of them."""

    def __init__(self) -> None:
        self._region: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0

    def take(self, size: int) -> torch.Tensor:
        region = self._region()
        if region is None or self._used + size > len(region):
            region = _map(_SHELF_BYTES)
            self._region, self._used = weakref.ref(region), 0
        start, self._used = self._used, self._used + size + -size % _CACHE_LINE
        return torch.frombuffer(region, dtype=torch.uint8, count=size, offset=start)


_shelf = _Shelf()


def allocate_weights(size: int) -> torch.Tensor:
    """The same for a matrix. By itself, a small one would fill no huge page, and so get none."""
    return _shelf.take(size) if 0 < size <= _SHELF_BYTES // 4 else allocate(size)
