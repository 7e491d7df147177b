"""Large, long-lived allocations."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator

import torch

_CACHE_LINE = 64
_SHELF_BYTES = 64 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _map(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages spare the TLB when each step streams through all the weights.
    with contextlib.suppress(OSError):  # The kernel may be built without them.
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


def allocate(size: int) -> torch.Tensor:
    """Zeroed bytes that take memory only once they are written."""
    return torch.frombuffer(_map(max(size, 1)), dtype=torch.uint8)[:size]


def trim() -> None:
    with contextlib.suppress(AttributeError):  # Only glibc keeps freed memory in this way.
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def reusing_freed() -> Iterator[None]:
    """Have malloc keep a layer's tensors for the next. Fresh pages cost a tower a third more."""
    _keep_on_heap(1 << 30)
    try:
        yield
    finally:
        _keep_on_heap(32 << 20)  # The most that glibc comes to by itself.


def _keep_on_heap(size: int) -> None:
    if {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys():
        return  # The user's values could not be read, and so not be put back.
    with contextlib.suppress(AttributeError):
        set_option = ctypes.CDLL(None).mallopt
        if set_option(_M_MMAP_THRESHOLD, size):
            set_option(_M_TRIM_THRESHOLD, 2 * size - 1)


class _Shelf:
    """A region that small matrices share."""

    def __init__(self) -> None:
        self._region: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0

    def take(self, size: int) -> torch.Tensor:
        region = self._region()
        if region is None or self._used + size > len(region):
            region = _map(_SHELF_BYTES)
            self._region, self._used = weakref.ref(region), 0
        start, self._used = self._used, self._used + size + -size % _CACHE_LINE
        lease = memoryview(region)[start : start + size]
        weakref.finalize(lease, _give_back, region, start, start + size).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8)


def _give_back(region: mmap.mmap, start: int, stop: int) -> None:
    """The pages that hold nothing else."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop:
        region.madvise(mmap.MADV_DONTNEED, start, stop - start)


_shelf = _Shelf()


def allocate_weights(size: int) -> torch.Tensor:
    """`allocate`, for a matrix. By itself, a small one would fill no huge page, and get none."""
    return _shelf.take(size) if 0 < size <= _SHELF_BYTES // 4 else allocate(size)
