"""Which of the loaded plugins a worker uses, and the line of the log that says so."""

from collections.abc import Collection, Iterable

import importlib_metadata
from torch import nn

from vllm_cairn import startup
from vllm_cairn._adapter.state import WorkerState
from vllm_cairn._service import Service
from vllm_cairn.settings import Settings


def plugins_in_use(state: WorkerState) -> dict[str, str]:
    """The versions of those that gave the worker a kernel, or any part of its model or its step."""
    plugins = state.device.settings.plugins.selection.plugins
    by_package = {_package(each.entry_point.module): each for each in plugins}
    used = _packages_behind(state, {"vllm_cairn", *by_package})
    used |= {_package(getattr(each.run, "__module__", "")) for each in state.kernels}
    return {each.name: each.version for name, each in by_package.items() if name in used}


def summary(state: WorkerState) -> str:
    parts, plugins = state.parts, state.device.settings.plugins
    names = ", ".join(f"{name} {version}" for name, version in plugins_in_use(state).items())
    drafter = f"; drafter: {type(parts.drafter).__name__}" if parts.drafter else ""
    stranded = plugins.selection.stranded.items()
    off = "".join(f"\nThe plugin {p.name} is off: {absence}" for p, absence in stranded)
    return (
        f"Cairn {importlib_metadata.version('vllm-cairn')} "
        f"on {startup.device_offer(plugins).name} ({parts.device.describe()}); "
        f"plugins: {names}{drafter}{off}"
    )


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _packages_behind(root: object, ours: Collection[str]) -> set[str]:
    """Those of the classes of what `root` holds, through modules and objects of `ours`."""
    packages: dict[type, set[str]] = {}
    seen, waiting = set(), [root]
    while waiting:
        # The settings hold the options of every plugin.
        if id(each := waiting.pop()) in seen or isinstance(each, Settings):
            continue
        if isinstance(each, Service) and each.stands_by:
            continue
        seen.add(id(each))
        if (kind := type(each)) not in packages:
            packages[kind] = {_package(base.__module__) for base in kind.__mro__}
        if isinstance(each, nn.Module) or not packages[kind].isdisjoint(ours):
            waiting += _attributes(each)
        elif isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, list | tuple):
            waiting += each
    return set().union(*packages.values())


def _attributes(owner: object) -> Iterable[object]:
    """Without running any property."""
    yield from getattr(owner, "__dict__", {}).values()
    for field in getattr(type(owner), "__attrs_attrs__", ()):
        yield getattr(owner, field.name, None)
