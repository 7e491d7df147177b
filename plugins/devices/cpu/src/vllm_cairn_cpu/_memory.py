"""Large, long-lived allocations."""

import contextlib
import mmap

import torch

_HUGE_PAGE = 2 << 20


def allocate(size: int) -> torch.Tensor:
    """Zeroed bytes that take memory only once they are written."""
    # Huge pages spare the TLB when each step streams through all the weights.
    huge = size >= _HUGE_PAGE // 4
    region = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)[:size]
