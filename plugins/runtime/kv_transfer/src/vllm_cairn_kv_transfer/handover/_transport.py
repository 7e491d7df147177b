"""What moves the bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np


class TransferError(Exception):
    """A load failed. Only its request is affected."""


class Transport(ABC):
    """One endpoint, with this rank's memory registered. Dropping it closes its connections."""

    address: bytes
    """What another endpoint needs to read from this one."""

    stops_on_failure = False
    """Whether nothing more is written after a `read` has failed, and threads may share it."""

    @abstractmethod
    def read(self, peer: bytes, pieces: np.ndarray) -> None:
        """Copy each int64 row's (local address, peer's address, bytes), or raise in due time."""


class Readers:
    """Reads that leave their memory alone once they have failed.

    A peer that was only suspended would go on sending, into blocks that another request has by
    then. So each read has an endpoint to itself, which is dropped if it fails.
    """

    def __init__(self, connect: Callable[[], Transport]) -> None:
        self._connect = connect
        self.served = connect()
        """The endpoint that others read from."""
        self._idle: list[Transport] = []

    def read(self, peer: bytes, pieces: np.ndarray) -> None:
        if self.served.stops_on_failure:
            self.served.read(peer, pieces)
            return
        try:
            endpoint = self._idle.pop()
        except IndexError:
            endpoint = self._connect()
        try:
            endpoint.read(peer, pieces)
        except Exception as error:
            reason = str(error)  # Its traceback would keep the endpoint open.
        else:
            self._idle.append(endpoint)
            return
        del endpoint
        raise TransferError(reason)
