"""Asking the hooks for a worker's parts."""

from collections.abc import Callable, Iterable, Sequence
from pkgutil import resolve_name
from typing import Any

import importlib_metadata

from vllm_cairn._adapter import config, speculation
from vllm_cairn._compose import composition
from vllm_cairn._engine.filters import OwnFilter
from vllm_cairn._engine.guarded_filter import GuardedFilter
from vllm_cairn.device import Device
from vllm_cairn.drafting import Drafter
from vllm_cairn.kernels import Kernel
from vllm_cairn.ledger import Ledger
from vllm_cairn.loading import ModelEdit, WeightLoader
from vllm_cairn.model import Model
from vllm_cairn.runner import Runner, RunnerParts
from vllm_cairn.sampling import Sampler
from vllm_cairn.services import Service, Worker
from vllm_cairn.settings import Settings
from vllm_cairn.slots import install_slots
from vllm_cairn.step import Stage


def kernels(device: Device) -> Sequence[Kernel]:
    by_operation = composition.current().roles(
        "cairn_kernels", "kernels for '{}'", _by_operation, settings=device.settings, device=device
    )
    return [kernel for own in by_operation.values() for kernel in own]


def trials() -> dict[str, Any]:
    return composition.current().roles(
        "cairn_trials", "trial of '{}'", lambda answer: {each.operation: each for each in answer}
    )


def _by_operation(kernels: Iterable[Kernel]) -> dict[str, list[Kernel]]:
    grouped: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        grouped.setdefault(kernel.operation, []).append(kernel)
    return grouped


def set_up_slots(device: Device, settings: Settings) -> None:
    fillings: Any = composition.current().roles(
        "cairn_slots", "slot '{.__name__}'", settings=settings, device=device
    )
    install_slots(fillings)


def model_edits(device: Device, settings: Settings) -> tuple[ModelEdit, ...]:
    return composition.current().ordered("cairn_model_edits", settings=settings, device=device)


def weight_loader(device: Device, settings: Settings) -> WeightLoader:
    loader: WeightLoader = composition.current().one(
        "cairn_weight_loader", "weight loader", settings=settings, device=device
    )
    return loader


def stages(device: Device, settings: Settings, model: Model) -> tuple[Stage, ...]:
    site = {"settings": settings, "device": device}
    return composition.current().ordered("cairn_stages", model=model, **site)


def sampler(device: Device, ledger: Ledger) -> Sampler:
    composed, site = composition.current(), {"settings": device.settings, "device": device}
    filters = tuple(
        # No request that is let through makes core's own raise, and a guard copies the logits.
        each if isinstance(each, OwnFilter) else GuardedFilter(each, device, ledger)
        for each in composed.ordered("cairn_logits_filters", ledger=ledger, **site)
    )
    made: Sampler = composed.one("cairn_sampler", "sampler", filters=filters, **site)
    return made


def drafter_class(settings: Settings) -> type[Drafter] | None:
    if settings.vllm_config.speculative_config is None:
        return None
    name = speculation.drafter_name(settings.vllm_config, composition.current().drafters())
    found: type[Drafter] = resolve_name(name)
    return found


def runner(parts: RunnerParts) -> Runner:
    made: Runner = composition.current().one("cairn_runner", "runner", parts=parts)
    return made


def services(worker: Worker) -> tuple[list[Service], dict[str, Callable[..., Any]]]:
    """The services in their order, and the calls that they answer."""
    made: list[Service] = []

    def calls_of(offered: Iterable[Service]) -> dict[str, Callable[..., Any]]:
        made.extend(offered := list(offered))
        return {name: call for each in offered for name, call in each.calls().items()}

    calls = composition.current().roles(
        "cairn_services", "call '{}'", calls_of, settings=worker.device.settings, worker=worker
    )
    return sorted(made, key=lambda each: (each.order, type(each).__module__)), calls


def summary(made: Runner, parts: RunnerParts) -> str:
    """What is logged at start-up."""
    plugins = ", ".join(f"{p.name} {p.version}" for p in composition.current().plugins)
    stages = ", ".join(type(stage).__name__ for stage in parts.target.stages) or "none"
    drafter = f"; drafter: {type(parts.drafter).__name__}" if parts.drafter else ""
    stranded = composition.current().stranded.items()
    off = "".join(f"\nThe plugin {p.name} is off: {absence}" for p, absence in stranded)
    return (
        f"Cairn {importlib_metadata.version('vllm-cairn')} "
        f"on {config.device_offer().name} ({parts.device.describe()}); plugins: {plugins}; "
        f"runner: {type(made).__name__}; sampler: {type(parts.sampler).__name__}; stages: {stages}"
        f"{drafter}{off}"
    )
