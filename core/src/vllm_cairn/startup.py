"""The first steps of a start, for tools that work without an engine.

Importing this module imports neither torch nor vLLM. Inside an engine, use `Settings.plugins`.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from vllm_cairn import hookspecs
from vllm_cairn._builtin import hooks
from vllm_cairn._compose import discovery
from vllm_cairn._compose.composition import Composition
from vllm_cairn._compose.discovery import installed
from vllm_cairn._compose.options import read_options
from vllm_cairn.errors import StartupError, suggest
from vllm_cairn.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel

__all__ = [
    "Composition",
    "compose",
    "device_class",
    "device_offer",
    "installed",
    "kernels_of",
    "settings_of",
]


def compose(selection: str | None = None) -> Composition:
    """The plugins that `selection` turns on. It is written as `CAIRN_PLUGINS` is, the default."""
    chosen = os.environ.get("CAIRN_PLUGINS", "") if selection is None else selection
    return _compose(chosen, tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _compose(selection: str, search_path: tuple[str, ...]) -> Composition:
    return Composition(discovery.select(installed(), selection), hookspecs, hooks)


def device_offers(plugins: Composition) -> dict[str, hookspecs.DeviceOffer]:
    """Every device that could be chosen, by name."""
    return plugins.roles("cairn_devices", "device '{}'", lambda own: {d.name: d for d in own})


def device_offer(plugins: Composition) -> hookspecs.DeviceOffer:
    """The device that `CAIRN_DEVICE` names, or else the best one that is present."""
    offers, name = device_offers(plugins), os.environ.get("CAIRN_DEVICE", "")
    if name in offers:
        return offers[name]
    if name and offers:
        remedy = plugins.hint("devices", name) or suggest(name, offers)
        raise StartupError(f"CAIRN_DEVICE names '{name}', which no plugin provides.", remedy)
    if not (present := [offer for offer in offers.values() if offer.present()]):
        remedy = plugins.hint("devices", "cpu") or "Install a device plugin."
        raise StartupError("No plugin provides a device that this host has.", remedy)
    return max(present, key=lambda offer: (offer.priority, offer.name))


def device_class(plugins: Composition) -> type[Device]:
    """The class of `device_offer`. Loading it imports torch."""
    offer = device_offer(plugins)
    try:
        return offer.load()
    except ImportError as error:
        raise StartupError(
            f"The device '{offer.name}' failed to import: {error}.",
            "Repair its package, or choose another device with CAIRN_DEVICE.",
        ) from error


def settings_of(plugins: Composition, config: VllmConfig) -> Settings:
    """The settings of an engine with this configuration. A bad option is a `StartupError`."""
    options, faults = read_options(plugins, cast(Any, config.additional_config))
    StartupError.raise_all(faults)
    return Settings(config, options, plugins=plugins)


def kernels_of(device: Device) -> list[Kernel]:
    """The plugins' kernels for `device`. A tie or an unknown operation is a `StartupError`."""
    plugins = device.settings.plugins
    offers: dict[object, list[tuple[str, Kernel]]] = {}
    unused = {each.entry_point.module.partition(".")[0] for each in plugins.selection.left_out}
    unused -= (used := {e.entry_point.module.partition(".")[0] for e in plugins.selection.plugins})
    for package, kernel in plugins.offers("cairn_kernels", settings=device.settings, device=device):
        # An absent package is a misspelt one if a plugin in use has the rest of the name.
        if kernel.package not in unused and (find_spec(kernel.package) or _exists(kernel, used)):
            try:
                offers.setdefault((kernel.target, kernel.priority), []).append((package, kernel))
            except StartupError as error:
                cause = f"{package} has a kernel that could never run. {error.cause}"
                raise StartupError(cause, error.remedy) from None
    for own in offers.values():
        plugins.best(own, f"kernels for '{own[0][1].target.qualified_name}'")
    return [kernel for own in offers.values() for _, kernel in own]


def _exists(kernel: Kernel, packages: Iterable[str]) -> bool:
    rest = str(kernel.operation).removeprefix(kernel.package)
    for package in get_close_matches(kernel.package, list(packages), cutoff=0.3):
        with suppress(AttributeError, ImportError):
            return bool(resolve_name(package + rest))
    return False
