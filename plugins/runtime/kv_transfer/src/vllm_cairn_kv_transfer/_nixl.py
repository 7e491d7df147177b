"""Split prefill over NIXL."""

import time
import uuid
from collections.abc import Sequence
from typing import Literal

import numpy as np
from torch import Tensor
from vllm import envs
from vllm.config import KVTransferConfig

from vllm_cairn import StartupError, startup
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn_kv_transfer.handover import Handover, Options, TransferError, Transport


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


class _Agent(Transport):
    def __init__(self, memory: Sequence[Tensor], options: NixlOptions) -> None:
        try:
            from nixl._api import nixl_agent, nixl_agent_config
        except ImportError as error:
            raise StartupError(f"NIXL failed to import: {error}.", "Install nixl.") from error
        config = nixl_agent_config(backends=list(options.backends), num_threads=options.num_threads)
        self._agent, self._patience = nixl_agent(uuid.uuid4().hex, config), options.timeout
        self._agent.register_memory([(m.data_ptr(), m.nbytes, 0, "") for m in memory], "DRAM")
        self.address = self._agent.get_agent_metadata()
        self._peers: dict[bytes, str] = {}

    def read(self, peer: bytes, pieces: np.ndarray) -> None:
        agent, deadline = self._agent, time.monotonic() + self._patience
        if peer not in self._peers:
            self._peers[peer] = agent.add_remote_agent(peer)
        sides = (np.column_stack([at, pieces[:, 2], 0 * at]) for at in pieces.T[:2])
        lists = (agent.get_xfer_descs(each.astype(np.uint64), "DRAM") for each in sides)
        handle = agent.initialize_xfer("READ", *lists, self._peers[peer])
        try:
            state = agent.transfer(handle)
            while state == "PROC" and time.monotonic() < deadline + pieces[:, 2].sum() / 1e8:
                time.sleep(0.0002)
                state = agent.check_xfer_state(handle)
        finally:
            agent.release_xfer_handle(handle)
        if state != "DONE":
            raise TransferError("NIXL could not read from the prefiller.")
