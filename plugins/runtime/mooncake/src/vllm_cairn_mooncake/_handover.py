"""Split prefill over Mooncake's transfer engine."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from torch import Tensor
from vllm import envs
from vllm.utils.network_utils import get_ip, join_host_port

from vllm_cairn import StartupError
from vllm_cairn.device import Device
from vllm_cairn_kv_transfer.handover import Handover, Options, TransferError, Transport

_PIECES_AT_ONCE = 1024  # In one batch.
# Mooncake's TCP transport queues 1,024 for a peer, and fails what does not fit.
_IN_FLIGHT = 64
_POLL_SECONDS = 0.0002


def _lease() -> float:
    """vLLM's default is far longer, as its decoders do not renew a lease."""
    is_given = envs.is_set("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT")
    return max(1, envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT) if is_given else 30


class MooncakeOptions(Options):
    kv_lease_duration: float = msgspec.field(default_factory=_lease)
    mooncake_protocol: str | None = None
    device_name: str = ""
    # vllm-ascend's. Each side describes its own ranks, and a card always uses its own transport.
    prefill: dict[str, Any] | None = None
    decode: dict[str, Any] | None = None
    use_ascend_direct: bool = True


class MooncakeConnector(Handover):
    option_class = MooncakeOptions

    def first_desk(self) -> tuple[str, int]:
        return get_ip(), self._kv_transfer_config.kv_port

    def connect(self, device: Device, memory: Sequence[Tensor]) -> Transport:
        protocol = self.options.mooncake_protocol or device.fabric or "tcp"
        return (_TcpEngine if protocol == "tcp" else _Engine)(protocol, memory, self.options)


class MooncakeLayerwiseConnector(MooncakeConnector):
    is_layerwise = True


class _Engine(Transport):
    def __init__(self, protocol: str, memory: Sequence[Tensor], options: MooncakeOptions) -> None:
        # Mooncake takes these from the environment alone.
        os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(math.ceil(options.timeout)))
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            build = "npu" if protocol == "ascend" else "non-cuda"
            raise StartupError(
                f"Mooncake failed to import: {error}.",
                f"Install mooncake-transfer-engine-{build}, and the system's libibverbs.",
            ) from error
        engine = self._engine = TransferEngine()
        if engine.initialize(host := get_ip(), "P2PHANDSHAKE", protocol, options.device_name):
            raise StartupError(
                f"Mooncake's engine did not start with the protocol {protocol} at {host}.",
                "Its own lines in the log say why. VLLM_HOST_IP chooses the address.",
            )
        if any(engine.register_memory(each.data_ptr(), each.nbytes) for each in memory):
            raise StartupError(
                "Mooncake could not register the caches.", "Its own lines in the log say why."
            )
        self.address = join_host_port(host, engine.get_rpc_port()).encode()
        self.stops_on_failure = protocol == "ascend"  # It disconnects from the peer.

    def read(self, peer: bytes, pieces: np.ndarray) -> None:
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            columns = pieces[first : first + _PIECES_AT_ONCE].T.tolist()
            if self._engine.batch_transfer_sync_read(peer.decode(), *columns):
                raise TransferError(f"Mooncake could not read from {peer.decode()}.")


class _TcpEngine(_Engine):
    """Mooncake's own wait spins, on a core that both the transfer and the model need."""

    def __init__(self, protocol: str, memory: Sequence[Tensor], options: MooncakeOptions) -> None:
        os.environ.setdefault("MC_FORCE_TCP", "1")
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        super().__init__(protocol, memory, options)
        self._patience = options.timeout

    def read(self, peer: bytes, pieces: np.ndarray) -> None:
        # Only a batch's first piece can be asked after, so each is a batch.
        batches, name = deque[int](), peer.decode()
        for local, remote, size in pieces.tolist():
            if len(batches) == _IN_FLIGHT:
                self._await(batches.popleft(), name)
            batches.append(self._engine.batch_transfer_async_read(name, [local], [remote], [size]))
        for batch in batches:
            self._await(batch, name)

    def _await(self, batch: int, peer: str) -> None:
        deadline = time.monotonic() + self._patience
        while (status := self._engine.transfer_check_status(batch) if batch else -1) != 1:
            if status or time.monotonic() > deadline:
                raise TransferError(f"Mooncake could not read from {peer}.")
            time.sleep(_POLL_SECONDS)
