"""Split prefill over NIXL."""

import ctypes
import logging
import mmap
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, repeat
from typing import Any, Literal

import numpy as np
from msgspec import Struct, msgpack
from torch import Tensor
from vllm import envs
from vllm.config import KVTransferConfig

from vllm_cairn import StartupError, startup
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn_kv_transfer.handover import Handover, Options, TransferError, Transport

_log = logging.getLogger("vllm.cairn.kv_transfer")

_LANDING_BYTES, _MOST_PIECES = 8 << 20, 256
_BUSY_SECONDS, _IDLE_SECONDS = 0.0002, 0.003

_abandoned: list[mmap.mmap] = []  # They keep their addresses, and none of their pages.


class NixlOptions(Options):
    backends: tuple[str, ...] = ("UCX",)
    num_threads: int = 0
    transfer_mode: Literal["pull"] = "pull"


class NixlConnector(Handover):
    option_class = NixlOptions

    @classmethod
    def review(cls, transfer: KVTransferConfig, settings: Settings) -> None:
        super().review(transfer, settings)
        if startup.device_class(settings.plugins).fabric:
            raise StartupError(
                "NIXL cannot reach this device's memory.", "Name MooncakeConnectorV1 instead."
            )

    def first_desk(self) -> tuple[str, int]:
        return envs.VLLM_NIXL_SIDE_CHANNEL_HOST, envs.VLLM_NIXL_SIDE_CHANNEL_PORT

    def connect(self, device: Device, memory: Sequence[Tensor]) -> Transport:
        return _Agent(memory, self.options)


class _Request(Struct):
    """Write the pieces at these `addresses`, one after another from `landing` on."""

    reader: bytes
    landing: int
    addresses: list[int]
    sizes: list[int]


class _Agent(Transport):
    """The reader asks, and the other side writes.

    Over TCP, UCX aborts a process that is being read from when the reader goes. A late write may
    reach a process on the same host without its agent, so writes land in memory of their own.
    """

    def __init__(self, memory: Sequence[Tensor], options: NixlOptions) -> None:
        try:
            from nixl._api import nixl_agent, nixl_agent_config
        except ImportError as error:
            raise StartupError(f"NIXL failed to import: {error}.", "Install nixl.") from error
        config = nixl_agent_config(backends=list(options.backends), num_threads=options.num_threads)
        self._agent, self._patience = nixl_agent(uuid.uuid4().hex, config), options.timeout
        self._landing = mmap.mmap(-1, _LANDING_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._start = np.frombuffer(self._landing, np.uint8).ctypes.data
        regions = (self._start, _LANDING_BYTES), *((m.data_ptr(), m.nbytes) for m in memory)
        self._agent.register_memory([(*region, 0, "") for region in regions], "DRAM")
        self.address = self._agent.get_agent_metadata()
        self._peers: dict[bytes, str] = {}

    def read(self, peer: bytes, pieces: np.ndarray) -> None:
        try:
            for batch in _batches(pieces):
                self._fetch(peer, *zip(*batch, strict=True))
        except Exception as error:
            self._landing.madvise(mmap.MADV_DONTNEED)
            _abandoned.append(self._landing)
            raise TransferError(f"NIXL could not read from the prefiller: {error}") from error

    def _fetch(self, peer: bytes, targets: Any, addresses: Any, sizes: Any) -> None:
        request = _Request(self.address, self._start, addresses, sizes)
        self._agent.send_notif(self._name_of(peer), msgpack.encode(request))
        deadline = time.monotonic() + self._patience
        while not self._agent.get_new_notifs():
            if time.monotonic() > deadline:
                raise TimeoutError(f"it has not answered for {self._patience:g} s.")
            time.sleep(_BUSY_SECONDS)
        places = accumulate(sizes, initial=self._start)
        for piece in zip(targets, places, sizes, strict=False):
            ctypes.memmove(*piece)

    def serve(self) -> None:
        threading.Thread(target=self._serve, name="cairn-nixl", daemon=True).start()

    def _serve(self) -> None:
        agent, writes, asked = self._agent, list[Any](), 0.0
        while True:
            for text in chain.from_iterable(agent.get_new_notifs().values()):
                asked = time.monotonic()
                with _surviving():
                    writes.append(self._write(msgpack.decode(text, type=_Request)))
            writes = list(filter(self._goes_on, writes))
            time.sleep(_BUSY_SECONDS if time.monotonic() < asked + 0.1 else _IDLE_SECONDS)

    def _write(self, request: _Request) -> Any:
        sides = request.addresses, accumulate(request.sizes, initial=request.landing)
        rows = (list(zip(at, request.sizes, repeat(0), strict=False)) for at in sides)
        lists = (self._agent.get_xfer_descs(each, "DRAM") for each in rows)
        handle = self._agent.initialize_xfer(
            "WRITE", *lists, self._name_of(request.reader), b"done"
        )
        self._agent.transfer(handle)
        return handle

    def _goes_on(self, handle: Any) -> bool:
        with _surviving():
            if self._agent.check_xfer_state(handle) == "PROC":
                return True
        with _surviving():
            self._agent.release_xfer_handle(handle)
        return False

    def _name_of(self, peer: bytes) -> str:
        if peer not in self._peers:
            self._peers[peer] = self._agent.add_remote_agent(peer)
        return self._peers[peer]


def _batches(pieces: np.ndarray) -> Iterator[list[tuple[int, int, int]]]:
    """Each fits the landing."""
    batch: list[tuple[int, int, int]] = []
    room = _LANDING_BYTES
    for local, remote, size in pieces.tolist():
        for done in range(0, size, _LANDING_BYTES):
            if (part := min(size - done, _LANDING_BYTES)) > room or len(batch) == _MOST_PIECES:
                yield batch
                batch, room = [], _LANDING_BYTES
            batch.append((local + done, remote + done, part))
            room -= part
    if batch:
        yield batch


@contextmanager
def _surviving() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The reader gives up by itself.
        _log.warning("NIXL could not send a cache to a decoder: %s", error)
