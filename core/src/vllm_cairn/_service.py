"""The base class of services. `services` exports it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.model import Model
from vllm_cairn.step import Batch

if TYPE_CHECKING:
    from vllm.v1.outputs import KVConnectorOutput


class Service:
    """A plugin's object that follows every step and outlives the model. A lower `order` is first.

    Override what you need. No method is called for a draft model.
    """

    order: int = 0

    stands_by: bool = False
    """Whether the model and the flags give it no work. Its plugin is then not listed as in use."""

    def calls(self) -> Mapping[str, Callable[..., Any]]:
        """Methods for the worker, by the names that vLLM or `collective_rpc` calls them by."""
        return {}

    def screen(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        """The kernels to install in place of these, before a model is loaded."""
        return kernels

    def attach(self, model: Model) -> None:
        """Called when `model` has been loaded, at the start and after each reload."""

    def approves(self) -> bool:
        """Whether the first model may stay. It is asked before the caches are planned.

        If it is False, as it must then be on every rank, the worker closes its services and lets
        go of the model, and makes both anew.
        """
        return True

    def start(self) -> None:
        """Called once, when the caches have been allocated and before the warm-up."""

    def preserve(self, schedule: Schedule) -> None:
        """Called first in a step, while the blocks and the ledger are as the last one left them."""

    def begin(self, schedule: Schedule) -> None:
        """Called when the ledger has admitted a step, which may have no tokens."""

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        """Change or add to the arguments of `Model.forward`, outside any graph.

        For each size of `view`, give the same names and memory every time: graphs read from there.
        """

    def logits(self, requests: Sequence[Request], proceed: Callable[[], Tensor]) -> Tensor:
        """Return the logits that `proceed` computes, whose rows are for these requests."""
        return proceed()

    def end(self, schedule: Schedule) -> KVConnectorOutput | None:
        """Called after the forward pass is launched. One service may report on transfers."""
        return None

    def rest(self) -> None:
        """Called when a step, idle or not, has launched all its work, sampling and drafts too."""

    def rehearse_largest(self) -> object:
        """Take as much memory as this service could, and return what would stay allocated."""
        return None

    def statistics(self) -> Mapping[str, float]:
        """Counters for the worker's `cairn_statistics` call, under names of the service's own."""
        return {}

    def close(self) -> None:
        """Called when the worker shuts down, or makes its services anew."""
