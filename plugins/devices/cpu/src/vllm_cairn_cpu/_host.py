"""What this process may use of the machine."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_AVX2 = {"avx2", "fma", "f16c"}
_NEEDS = {
    "avx512": _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq"},
    "avx2": _AVX2,
    "i8mm": {"asimddp", "i8mm", "bf16"},
    "dotprod": {"asimddp"},
    "portable": set(),
}


def instruction_sets(root: Path = Path("/")) -> list[str]:
    """The builds of the kernels that this processor can run, best first."""
    lines = (root / "proc/cpuinfo").read_text().splitlines()
    listed = (set(line.split()) for line in lines if line.startswith(("flags", "Features")))
    flags = next(listed, set())
    return [name for name, needs in _NEEDS.items() if needs <= flags]


def cores(root: Path = Path("/")) -> int:
    """Cores in the affinity mask, but no more than the cgroups' quota pays for."""
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            # Rounded down: a throttled thread would hold up all the others.
            limits.append(max(1, math.floor(int(words[0]) / int(words[1]))))
    return min(limits)


def keep_to_share(rank: int, ranks: int, threads: int) -> None:
    """Give this thread, and those that it starts, one rank's run of the cores, if it suffices."""
    allowed = sorted(os.sched_getaffinity(0))
    if threads <= (each := len(allowed) // ranks):
        os.sched_setaffinity(0, allowed[rank * each : (rank + 1) * each])


def total_memory(root: Path = Path("/")) -> int:
    limits = [limit for group in _cgroups(root, "memory") for limit in _memory_limits(group)]
    return min([int(psutil.virtual_memory().total), *limits])


def available_memory(root: Path = Path("/")) -> int:
    """What the machine and every cgroup have left. Cached files do not count as used."""
    room = [int(psutil.virtual_memory().available)]
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.stat")
        used = dict(zip(words[::2], words[1::2], strict=True))
        held = sum(int(used.get(name, 0)) for name in ("anon", "total_rss", "shmem"))
        room += [limit - held for limit in _memory_limits(group)]
    return min(room)


def _memory_limits(group: Path) -> list[int]:
    words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
    return [int(word) for word in words if word.isdigit()]


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroups and their ancestors, in version 1 or 2. Some may not be mounted."""
    for line in _words(root / "proc/self/cgroup", separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def _words(file: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in file.read_text().split(separator) if word]
    except OSError:
        return []
