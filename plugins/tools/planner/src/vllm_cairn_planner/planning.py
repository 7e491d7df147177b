"""Making plans. Each runs in a process of its own, since an engine changes its process for good."""

import gc
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

from vllm_cairn import StartupError, startup
from vllm_cairn_planner._cards import kind_of
from vllm_cairn_planner._forks import Fork
from vllm_cairn_planner.results import Launch, Plan

__all__ = ["plan", "plans"]


def plan(launch: Launch) -> Plan:
    """Plan one start. Call it from a process that has not imported vLLM for another device."""
    ((_, made),) = plans([launch])
    return made


def plans(launches: Iterable[Launch]) -> Iterator[tuple[Launch, Plan]]:
    """Plan several, as many at a time as there are cores, and yield each when it is done."""
    running: dict[Connection, tuple[Launch, Fork]] = {}

    def finished() -> tuple[Launch, Plan]:
        pipe = wait(list(running))[0]
        assert isinstance(pipe, Connection)
        launch, fork = running.pop(pipe)
        try:
            return launch, fork.receive()
        except StartupError as fault:
            return launch, Plan(refusals=[str(fault)], card=launch.card)
        finally:
            fork.close()

    try:
        for launch in launches:
            import_vllm(kind_of(launch.card).device)
            fork = Fork(partial(_make, launch))
            running[fork.pipe] = launch, fork
            # A plan for the CPU times its kernels, which another plan would disturb.
            if launch.card == "cpu" or len(running) >= len(os.sched_getaffinity(0)):
                yield finished()
        while running:
            yield finished()
    finally:
        for _, fork in running.values():
            fork.close()


@cache
def import_vllm(device: str) -> None:
    """Once, for all plans. It takes most of a small one's time."""
    if "vllm.platforms" in sys.modules and os.environ.get("CAIRN_DEVICE") != device:
        raise RuntimeError(f"This process has imported vLLM for another device than {device}.")
    os.environ["CAIRN_DEVICE"] = device
    os.environ["CAIRN_FIXED_DRAFTS"] = "1"  # Without weights, no draft would seem worth making.
    chosen = os.environ.get("CAIRN_PLUGINS", "").strip()
    if chosen and not chosen.startswith("-"):
        own = (name for name in (device, "planner") if name in startup.installed())
        os.environ["CAIRN_PLUGINS"] = ",".join([chosen, *own])
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.update(VLLM_LOGGING_STREAM="ext://sys.stderr", VLLM_HOST_IP="127.0.0.1")
    startup.device_offer(startup.compose())
    gc.disable()  # Importing makes millions of objects, and next to no garbage.
    from vllm_cairn_planner import _configuration, _start  # noqa: F401

    _configuration.parser()
    gc.freeze()  # Or a child's collector would touch, and so copy, all of them.
    gc.enable()


def _make(launch: Launch, pipe: Connection) -> None:
    import torch

    from vllm_cairn_planner._start import Start

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    os.environ.update({**launch.environment, **kind_of(launch.card).environment})
    log = 2 if os.environ["VLLM_LOGGING_LEVEL"] != "ERROR" else os.open(os.devnull, os.O_WRONLY)
    for descriptor in 1, 2:
        os.dup2(log, descriptor)
    with tempfile.TemporaryDirectory(prefix="cairn-plan-") as folder:
        made = Start(launch, Path(folder)).plan()
    pipe.send(made)
