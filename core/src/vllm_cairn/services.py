"""What a plugin keeps in a worker for its whole life, and what the worker lets it do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from vllm.v1.outputs import KVConnectorOutput

    from vllm_cairn.caches import CacheShape
    from vllm_cairn.checks import Trial
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel
    from vllm_cairn.ledger import Ledger, Schedule
    from vllm_cairn.loading import Tensors
    from vllm_cairn.model import Model
    from vllm_cairn.runner import RunnerParts
    from vllm_cairn.step import Batch

__all__ = ["Service", "Worker"]


class Worker(ABC):
    """Every rank must call the methods that change it, and between steps."""

    device: Device
    ledger: Ledger

    parts: RunnerParts
    """Those of the current model. There are none yet when a service is made."""

    cache_plan: Any
    """vLLM's `KVCacheConfig`, once the caches exist."""

    @abstractmethod
    def pages(self) -> Mapping[str, tuple[CacheShape, Sequence[Tensor]]]:
        """Each paged layer's memory, as [scheduler blocks, bytes] in the device's own layout.

        There are two such tensors if the device keeps keys and values apart, and otherwise one.
        """

    @abstractmethod
    def trials(self) -> Mapping[str, Trial]:
        """What the plugins answer to `cairn_trials`, by operation."""

    @abstractmethod
    def rehearse_briefly(self) -> None:
        """Before the caches exist: run a short and a long row of padding, and sample from them."""

    @abstractmethod
    def drop_caches(self) -> None:
        """Let go of the caches and the graphs. No step with tokens may run until they are back."""

    @abstractmethod
    def restore_caches(self) -> None:
        """Make empty caches if they were dropped, and warm up. A `ValueError` leaves none."""

    @abstractmethod
    def outdate_caches(self) -> None:
        """Have the scheduler forget what is cached, and recompute the requests that rest on it."""

    @abstractmethod
    def rebuild(self, weights: Tensors | None) -> None:
        """Load a new model beside the old one, from `weights` or else the checkpoint, and swap.

        Requests and services stay, and the caches are outdated. A `ValueError` changes nothing.
        """


class Service:
    """Sees every step, and outlives the model. A lower `order` goes first.

    Override what you need. No method is called for a draft model.
    """

    order: int = 0

    def calls(self) -> Mapping[str, Callable[..., Any]]:
        """Methods for the worker, by the names that vLLM or `collective_rpc` calls them by."""
        return {}

    def screen(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        """The kernels to install in place of these, before a model is loaded."""
        return kernels

    def attach(self, model: Model) -> None:
        """A model has been loaded, perhaps in place of another."""

    def approves(self) -> bool:
        """Asked once the first model is attached, and before its caches are planned.

        If it is False, as it must then be on every rank, the worker closes its services and lets
        go of the model, and makes both anew.
        """
        return True

    def start(self) -> None:
        """The caches exist for the first time."""

    def begin(self, schedule: Schedule) -> None:
        """The ledger has admitted a step, which may have no tokens."""

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        """Change or add to the arguments of `Model.forward`, outside any graph.

        For each size of `view`, give the same names and memory every time: graphs read from there.
        """

    def end(self, schedule: Schedule) -> KVConnectorOutput | None:
        """The step's forward pass has been launched. One service may report on transfers."""
        return None

    def rehearse_largest(self) -> object:
        """Take as much memory as this service could, and return what would stay allocated."""
        return None

    def statistics(self) -> Mapping[str, int]:
        """Counters for the worker's `cairn_statistics` call, under names of the service's own."""
        return {}

    def close(self) -> None:
        """The worker is shutting down."""
