"""Keeping the ranks of a single host off the network, since they do not authenticate each other.

gloo listens on the address of the host's name, and torch's stores on every interface.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from vllm_cairn._adapter.reporting import in_vllms_process
from vllm_cairn.settings import Settings

_GLOO = "GLOO_SOCKET_IFNAME"
_PATIENCE = 600


def confine_engines(settings: Settings) -> None:
    """Called before data-parallel engines start. They have a group and a store of their own."""
    parallel = settings.vllm_config.parallel_config
    if settings.on_one_host and parallel.data_parallel_size > 1:
        os.environ.setdefault(_GLOO, "lo")
        threading.Thread(target=_confine_store, args=(parallel,), daemon=True).start()


def _confine_store(parallel: Any) -> None:
    """vLLM opens one for as long as the engines start, and takes no socket for it."""
    deadline = time.monotonic() + _PATIENCE
    while not parallel._coord_store_port and time.monotonic() < deadline:
        time.sleep(0.01)
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError, IndexError), _borrowed(int(descriptor.name)) as candidate:
            if candidate.getsockname()[1] == parallel._coord_store_port:
                candidate.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()


@contextmanager
def confined_groups(settings: Settings, rank: int, backend: str, timeout: Any) -> Iterator[None]:
    """Around the making of a worker's process groups."""
    chooses = settings.on_one_host and _GLOO not in os.environ
    if chooses:
        os.environ[_GLOO] = "lo"
    try:
        parallel = settings.vllm_config.parallel_config
        if settings.on_one_host and parallel.data_parallel_size > 1 and parallel._coord_store_port:
            _join_the_engines(parallel, rank, backend, timeout)
        yield
    finally:
        if chooses and not in_vllms_process():  # The program may have groups of its own to make.
            del os.environ[_GLOO]


def _join_the_engines(parallel: Any, rank: int, backend: str, timeout: timedelta | None) -> None:
    """Make the group of all their ranks, which vLLM then leaves as it is."""
    host, size = parallel.data_parallel_master_ip, parallel.world_size_across_dp
    rank += parallel.data_parallel_rank * parallel.world_size
    board = TCPStore(host, parallel._coord_store_port, wait_for_workers=False)
    options: dict[str, Any] = {"timeout": timeout or dist.default_pg_timeout}
    if rank == 0:
        listener = socket.create_server((host, 0))
        board.set("cairn_port", str(listener.getsockname()[1]))
        options |= {"is_master": True, "master_listen_fd": listener.detach()}
    store = TCPStore(host, int(board.get("cairn_port")), wait_for_workers=False, **options)
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
