"""What a plugin keeps in a worker for its whole life, and what the worker lets it do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from vllm_cairn._service import Service
from vllm_cairn.device import Device
from vllm_cairn.ledger import Ledger
from vllm_cairn.loading import Tensors
from vllm_cairn.planes import Plane
from vllm_cairn.runner import Runner, RunnerParts

__all__ = ["Service", "Worker"]


class Worker(ABC):
    """The worker, as a service sees it. To change it, call on every rank and between steps."""

    device: Device
    ledger: Ledger

    runner: Runner
    parts: RunnerParts
    """The current model's runner and its parts. They do not exist yet when a service is made."""

    cache_plan: Any
    """vLLM's `KVCacheConfig`, once the caches exist."""

    is_outdated: bool
    """True from `outdate_caches` until a step's tokens are sampled."""

    @abstractmethod
    def pages(self) -> Mapping[str, tuple[Any, Sequence[Tensor]]]:
        """For each layer whose cache can be transferred: its spec, and its regions.

        A region is uint8 [scheduler blocks, bytes], in the device's own layout.
        """

    @abstractmethod
    def planes(self) -> Mapping[str, Sequence[Plane] | None]:
        """Each layer's cache, or None if it cannot be transferred. Ask in `Service.start`.

        Names hold for any layout of ranks. Those of a draft's layers begin with "draft.".
        """

    @abstractmethod
    def cache_memory(self) -> Sequence[Tensor]:
        """What `Device.allocate` gave for the caches."""

    @abstractmethod
    def allocate_padding_caches(self) -> None:
        """Make caches for steps of padding, before the real ones exist. `drop_caches` ends them."""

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
