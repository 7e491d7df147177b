"""Mooncake's Ascend transport: its rules, over the real engine's TCP.

The rules are those that vllm-ascend's connectors keep to, as of August 2026.
"""

import importlib
import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

_NAME = "mooncake.engine"
_ALIGNMENT, _MOST_REGIONS = 2 << 20, 256


class TransferEngine:
    """Each method that reports a failure returns -1, as the real ones do."""

    def __init__(self) -> None:
        self._served = _real().TransferEngine()
        self._regions: dict[int, int] = {}
        self._idle: list[Any] = []

    def initialize(self, host: str, metadata: str, protocol: str, device: str) -> int:
        if protocol != "ascend":
            return _refuse(f"the protocol {protocol} cannot reach a card's memory")
        os.environ["MC_FORCE_TCP"] = os.environ["MC_TCP_ENABLE_CONNECTION_POOL"] = "1"
        self._arguments = host, metadata, "tcp", device
        return int(self._served.initialize(*self._arguments))

    def get_rpc_port(self) -> int:
        return int(self._served.get_rpc_port())

    def register_memory(self, address: int, size: int) -> int:
        if address % _ALIGNMENT:
            return _refuse("registered memory must start at a multiple of 2 MiB")
        if len(self._regions) == _MOST_REGIONS:
            return _refuse(f"at most {_MOST_REGIONS} regions can be registered")
        self._regions[address], self._idle = size, []
        return int(self._served.register_memory(address, size))

    def batch_transfer_sync_read(
        self, peer: str, local: list[int], remote: list[int], sizes: list[int]
    ) -> int:
        for start, size in zip(local, sizes, strict=True):
            if not any(0 <= start - at <= length - size for at, length in self._regions.items()):
                return _refuse("a transfer's memory must lie within one registered region")
        # A card's transport disconnects when it fails. TCP goes on until its engine is dropped.
        try:
            reader = self._idle.pop()
        except IndexError:
            reader = _real().TransferEngine()
            reader.initialize(*self._arguments)
            for region in self._regions.items():
                reader.register_memory(*region)
        if not (status := int(reader.batch_transfer_sync_read(peer, local, remote, sizes))):
            self._idle.append(reader)
        return status


def _refuse(rule: str) -> int:
    print(f"The emulator's Mooncake: {rule}.", file=sys.stderr)
    return -1


@cache
def _real() -> ModuleType:
    stand_in = sys.modules.pop(_NAME)
    try:
        return importlib.import_module(_NAME)
    finally:
        sys.modules[_NAME] = stand_in


class _Module(ModuleType):
    @property
    def TransferEngine(self) -> type:
        _real()  # So that its absence shows where it is imported.
        return TransferEngine


def install() -> None:
    sys.modules[_NAME] = _Module(_NAME)
