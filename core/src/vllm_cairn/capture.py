"""The contract between a device that captures graphs and the code that it captures."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from vllm_cairn.deferred import settled

__all__ = ["Graph", "GraphPool", "outside_graph"]

_pool: ContextVar[GraphPool | None] = ContextVar("capturing_pool", default=None)


class Graph(ABC):
    """Recorded work, which reads and writes the same memory each time."""

    callbacks: int
    """How many times one replay calls back into Python."""

    @abstractmethod
    def replay(self) -> torch.Tensor:
        """Do the work again. The result is valid until any graph of the pool is replayed."""

    def first_result(self) -> torch.Tensor:
        """That of the work as it was just recorded. A device that only records must replay it."""
        return self.replay()

    def launch(self) -> torch.Tensor:
        """`replay`, for a caller that only passes the result on. It heeds `Device.aside`."""
        return self.replay()


class GraphPool(ABC):
    """Captures graphs that share their scratch memory, so only one of them runs at a time."""

    def capture(self, work: Callable[[], torch.Tensor]) -> Graph:
        """Record `work`, whose inputs must be buffers that outlive the graph."""
        with _capturing(self):
            return self.record(work)

    @abstractmethod
    def record(self, work: Callable[[], torch.Tensor]) -> Graph:
        """Run `work` once, and return a graph of it. `capture` calls this."""

    @abstractmethod
    def record_callback(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        """Have each replay of the graph being recorded call `function(*arguments)` here."""


def outside_graph(function: Callable[..., Any], *arguments: object) -> None:
    """Call `function(*arguments)`, and have a graph being captured call it anew at each replay.

    This is for work whose control flow depends on host values. The function writes its results
    into tensors among `arguments`, and reads what changes from objects that persist.
    """
    pool, arguments = _pool.get(), tuple(map(settled, arguments))
    if pool is None:
        function(*arguments)
        return
    with _capturing(None):
        pool.record_callback(function, arguments)


@contextmanager
def _capturing(pool: GraphPool | None) -> Iterator[None]:
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)
