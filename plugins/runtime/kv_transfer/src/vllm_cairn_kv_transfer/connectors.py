"""The base class of KV connectors that move Cairn's caches by what their kinds declare."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from vllm_cairn import StartupError
from vllm_cairn.planes import Plane
from vllm_cairn.services import Worker
from vllm_cairn.settings import Settings

__all__ = ["Caches", "PlaneConnector", "RequestRefused"]


class RequestRefused(Exception):
    """Raised in a scheduler's call about one request, it ends that one with this message."""


class Caches(dict[str, Tensor]):
    """What `register_kv_caches` is given. Its items are the views for vLLM's own connectors."""

    def __init__(self, views: Mapping[str, Tensor], worker: Worker) -> None:
        super().__init__(views)
        self.worker = worker
        self.counters: Counter[str] = Counter()
        """They join the worker's statistics."""
        self.reloads = 0
        """How often the weights have been replaced."""

    def planes(self) -> dict[str, Sequence[Plane]]:
        """The planes of each layer on this rank. It refuses a model that has any other cache."""
        planes = self.worker.planes()
        if fixed := [name for name, own in planes.items() if own is None]:
            raise StartupError(
                f"The cache of {fixed[0]} is of a kind that cannot be transferred.",
                "Start without --kv-transfer-config.",
            )
        return {name: own for name, own in planes.items() if own}


class PlaneConnector(KVConnectorBase_V1, SupportsHMA):
    """A connector for every kind of cache and layout. Return one from `cairn_connectors`."""

    spare_bytes = 0
    """The device's memory that it needs beside the caches."""

    @classmethod
    def review(cls, transfer: KVTransferConfig, settings: Settings) -> None:
        """Raise a `StartupError` for options that cannot work. No model has been loaded yet."""

    @abstractmethod
    def attach(self, caches: Caches) -> None:
        """Called on each rank once its caches exist."""

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        assert isinstance(kv_caches, Caches), "only Cairn's worker drives this connector"
        self.attach(kv_caches)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Layers are not told apart by these two calls, which come around a whole step."""

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        """See `wait_for_layer_load`."""
