"""Living with torch's threads, which are GNU OpenMP's in its Linux wheels."""

import ctypes
import functools
import os
import threading

import torch  # noqa: F401  (It loads the library.)

_PAUSE_SOFT = 1


def _gomp() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


@functools.cache
def survive_forks() -> None:
    """A forked child would wait for ever for the threads of its parent: end them before a fork."""
    if pause := getattr(_gomp(), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))


@functools.cache
def stop_spinning(process: int) -> None:
    """Keep torch's idle threads from spinning for milliseconds on the cores that the kernels need.

    GOMP_SPINCOUNT is read when torch is imported, which is before any plugin. But OpenMP also
    stops spinning while it has more threads than cores, so a team of that size is left asleep.
    It is done once for each `process`, as a fork keeps no threads.
    """
    gomp = _gomp()
    if gomp is None or "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        return

    def keep_team() -> None:
        nothing = ctypes.CDLL(None).getpid
        gomp.GOMP_parallel(nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
        threading.Event().wait()

    threading.Thread(target=keep_team, name="cairn-idle-team", daemon=True).start()
