"""Asking the hooks for a worker's parts."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm_cairn._builtin.filters import OwnFilter
from vllm_cairn._builtin.guarded_filter import GuardedFilter
from vllm_cairn.device import Device
from vllm_cairn.ledger import Ledger
from vllm_cairn.sampling import Sampler
from vllm_cairn.services import Service, Worker


def sampler(device: Device, ledger: Ledger) -> Sampler:
    plugins, site = device.settings.plugins, {"settings": device.settings, "device": device}
    filters = tuple(
        # No request that is let through makes core's own raise, and a guard copies the logits.
        each if isinstance(each, OwnFilter) else GuardedFilter(each, device, ledger)
        for each in plugins.ordered("cairn_logits_filters", ledger=ledger, **site)
    )
    made: Sampler = plugins.one("cairn_sampler", "sampler", filters=filters, **site)
    return made


def services(worker: Worker) -> tuple[list[Service], dict[str, Callable[..., Any]]]:
    """The services in their order, and the calls that they answer."""
    made: list[Service] = []

    def calls_of(offered: Iterable[Service]) -> dict[str, Callable[..., Any]]:
        made.extend(offered := list(offered))
        return {name: call for each in offered for name, call in each.calls().items()}

    calls = worker.device.settings.plugins.roles(
        "cairn_services", "call '{}'", calls_of, settings=worker.device.settings, worker=worker
    )
    return sorted(made, key=lambda each: (each.order, type(each).__module__)), calls
