"""What moves the bytes."""

from abc import ABC, abstractmethod

import numpy as np


class TransferError(Exception):
    """A load failed. Only its request is affected."""


class Transport(ABC):
    """One endpoint, with this rank's memory registered. Dropping it closes its connections."""

    address: bytes
    """What another endpoint needs to read from this one."""

    stops_on_failure = False
    """Whether nothing more is written after a `read` has failed, and threads may share it."""

    def serve(self) -> None:  # noqa: B027
        """Called once on the endpoint that others read from, if that takes any work here."""

    @abstractmethod
    def read(self, peer: bytes, pieces: np.ndarray) -> None:
        """Copy each int64 row's (local address, peer's address, bytes), or raise in due time."""
