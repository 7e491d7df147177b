"""Mooncake's store, as the scheduler and each rank reach it."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.utils.network_utils import get_ip

from vllm_cairn import StartupError
from vllm_cairn_mooncake._store_config import StoreConfig
from vllm_cairn_offload.tiers import PIECE_BYTES, Tier

PRIVATE = "private"
"""What the keys of blocks begin with that no other engine looks for."""


def connect(config: StoreConfig, protocol: str, lent: int, buffer: int) -> Any:
    """A client that lends the store `lent` bytes, and stages what it moves in `buffer`."""
    # Mooncake would try for 90 s, and hold the interpreter's lock all along.
    os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "3")
    if config.protocol == "tcp":
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        build = "npu" if config.protocol == "ascend" else "non-cuda"
        raise StartupError(
            f"Mooncake's store failed to import: {error}.",
            f"Install mooncake-transfer-engine-{build}, and the system's libibverbs.",
        ) from error
    store, host = MooncakeDistributedStore(), config.local_hostname or get_ip()
    tenant = {"tenant_id": config.tenant_id} if config.tenant_id else {}
    route = protocol, config.device_name, config.master_server_address
    if store.setup(host, config.metadata_server, lent, buffer, *route, **tenant):
        raise StartupError(
            f"Mooncake could not join the store of {config.master_server_address} from {host}, "
            f"with the protocol {protocol}.",
            "Start mooncake_master there first, and name a protocol that this build of Mooncake "
            "has, such as tcp. Its own lines in the log say more.",
        )
    return store


class StoreTier(Tier):
    def __init__(self, config: StoreConfig, rank: int, widest: int, patience: float) -> None:
        # A piece in each direction, and as much again since its allocator rounds up.
        buffer = max(config.local_buffer_size, 4 * max(PIECE_BYTES, widest))
        self._store = connect(config, config.protocol, config.global_segment_size, buffer)
        from mooncake.store import ReplicateConfig

        self._placing = ReplicateConfig()
        if config.preferred_segment:
            self._placing.preferred_segment = self._store.get_hostname()
        self._rank, self.patience = rank, patience
        self.has_first_weights = True

    def save(self, places: Sequence[str], rows: np.ndarray) -> None:
        if not (self.has_first_weights or places[0].startswith(PRIVATE)):
            raise ValueError("the weights have changed")  # The scheduler hears of it a step later.
        if status := self._store.put_batch(self._keys(places), list(rows), self._placing):
            raise OSError(f"Mooncake's store is full or out of reach ({status})")

    def load(self, places: Sequence[str], size: int) -> np.ndarray:
        buffers = self._store.batch_get_buffer(self._keys(places))
        if len(buffers) != len(places) or any(b is None or b.size() != size for b in buffers):
            raise OSError("Mooncake's store has lost a block, or is out of reach")
        return np.stack([np.frombuffer(each, np.uint8) for each in buffers])

    def close(self) -> None:
        self._store.close()

    def _keys(self, places: Sequence[str]) -> list[str]:
        return [share_of(place, self._rank) for place in places]


def share_of(place: str, rank: int) -> str:
    return f"{place}/{rank}"
