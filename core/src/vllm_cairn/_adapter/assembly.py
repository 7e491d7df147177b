"""Asking the hooks for a worker's parts."""

from collections.abc import Iterable
from typing import Any

import importlib_metadata

from vllm_cairn._adapter import config
from vllm_cairn._compose import composition
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel, install_kernels
from vllm_cairn.loading import ModelEdit, WeightLoader
from vllm_cairn.runner import Model, Runner, RunnerParts
from vllm_cairn.slots import install_slots


def set_up_kernels(device: Device) -> None:
    by_operation = composition.current().roles(
        "cairn_kernels", "kernels for '{}'", _by_operation, settings=device.settings, device=device
    )
    install_kernels(kernel for kernels in by_operation.values() for kernel in kernels)


def _by_operation(kernels: Iterable[Kernel]) -> dict[str, list[Kernel]]:
    grouped: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        grouped.setdefault(kernel.operation, []).append(kernel)
    return grouped


def set_up_slots(device: Device) -> None:
    fillings: Any = composition.current().roles(
        "cairn_slots", "slot '{.__name__}'", settings=device.settings, device=device
    )
    install_slots(fillings)


def model_edits(device: Device) -> tuple[ModelEdit, ...]:
    site = {"settings": device.settings, "device": device}
    return composition.current().ordered("cairn_model_edits", **site)


def weight_loader(device: Device) -> WeightLoader:
    loader: WeightLoader = composition.current().one(
        "cairn_weight_loader", "weight loader", settings=device.settings, device=device
    )
    return loader


def runner(device: Device, model: Model) -> tuple[Runner, RunnerParts]:
    composed = composition.current()
    site = {"settings": device.settings, "device": device}
    filters = composed.ordered("cairn_logits_filters", **site)
    sampler = composed.one("cairn_sampler", "sampler", filters=filters, **site)
    parts = RunnerParts(
        device, model, sampler, composed.ordered("cairn_stages", model=model, **site)
    )
    return composed.one("cairn_runner", "runner", parts=parts), parts


def summary(made: Runner, parts: RunnerParts) -> str:
    """The start-up line."""
    plugins = ", ".join(f"{p.name} {p.version}" for p in composition.current().plugins)
    stages = ", ".join(type(stage).__name__ for stage in parts.stages) or "none"
    return (
        f"Cairn {importlib_metadata.version('vllm-cairn')} "
        f"on {config.device_offer().name} ({parts.device.describe()}); plugins: {plugins}; "
        f"runner: {type(made).__name__}; sampler: {type(parts.sampler).__name__}; stages: {stages}"
    )
