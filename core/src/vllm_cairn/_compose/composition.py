"""The selected plugins, and the rules by which their answers combine."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pluggy

from vllm_cairn import hookspecs
from vllm_cairn._compose import discovery
from vllm_cairn._compose.discovery import CORE, Plugin, Selection
from vllm_cairn._compose.spelling import suggest
from vllm_cairn.errors import StartupError
from vllm_cairn.hookspecs import DeviceOffer

_HOOKS = [name for name in vars(hookspecs) if name.startswith("cairn_")]


class Composition:
    """Calls hooks. No result depends on the order in which plugins were installed."""

    def __init__(self, selection: Selection, defaults: object) -> None:
        plugins = self.plugins = selection.plugins
        self.stranded = selection.stranded
        self._manager = pluggy.PluginManager("cairn")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(defaults, CORE)
        self._packages = {CORE: CORE, **{plugin.name: plugin.package for plugin in plugins}}
        for plugin in plugins:
            self._register(plugin)

    def hooks_of(self, plugin: Plugin) -> list[str]:
        callers = self._manager.get_hookcallers(self._manager.get_plugin(plugin.name))
        return sorted(caller.name for caller in callers or ())

    def call(self, hook: str, **arguments: object) -> Iterator[tuple[str, Any]]:
        """Each answer that is not None, with the package that gave it. Core's comes first."""
        for package, ask in self.implementations(hook, **arguments):
            if (answer := ask()) is not None:
                yield package, answer

    def implementations(
        self, hook: str, **arguments: object
    ) -> Iterator[tuple[str, Callable[[], Any]]]:
        """Each package that implements `hook`, with a function that calls it."""
        # pluggy's own call would not say who answered, and conflicts must name the packages.
        for each in getattr(self._manager.hook, hook).get_hookimpls():
            taken = (arguments[name] for name in each.argnames)
            yield self._packages[each.plugin_name], functools.partial(each.function, *taken)

    def ordered(self, hook: str, **arguments: object) -> tuple[Any, ...]:
        """Everything that the plugins offer, by its `order` and then by package."""
        offers = [(p, item) for p, answer in self.call(hook, **arguments) for item in answer]
        return tuple(item for _, item in sorted(offers, key=lambda o: (o[1].order, o[0])))

    def roles(
        self,
        hook: str,
        noun: str,
        by_name: Callable[[Any], Mapping[str, Any]] = dict,
        **arguments: object,
    ) -> dict[str, Any]:
        """The holder of each role. `by_name` turns an answer into {role: holder}."""
        holders: dict[str, Any] = {}
        owners: dict[str, str] = {}
        for package, answer in self.call(hook, **arguments):
            for role, holder in by_name(answer).items():
                if owners.get(role, CORE) != CORE:
                    first, second = sorted((owners[role], package))
                    raise StartupError(
                        f"{first} and {second} both provide the {noun.format(role)}.",
                        "Uninstall one of them, or leave it out with CAIRN_PLUGINS.",
                    )
                if package != CORE or role not in holders:
                    holders[role], owners[role] = holder, package
        return holders

    def one(self, hook: str, noun: str, **arguments: object) -> Any:
        """The holder of a hook's only role."""
        return self.roles(hook, noun, lambda answer: {"": answer}, **arguments).get("")

    def features(self) -> set[str]:
        return set(self.roles("cairn_features", "feature '{}'", dict.fromkeys))

    def quantizations(self) -> dict[str, str]:
        return self.roles("cairn_quantizations", "quantization method '{}'")

    def drafters(self) -> dict[str, str]:
        return self.roles("cairn_drafters", "speculative method '{}'")

    def devices(self) -> dict[str, DeviceOffer]:
        return self.roles("cairn_devices", "device '{}'", _offers_by_name)

    def device(self, name: str) -> DeviceOffer:
        """The device that `CAIRN_DEVICE` names, or the best one present if `name` is empty."""
        offers = self.devices()
        if name in offers:
            return offers[name]
        if name and offers:
            raise StartupError(
                f"CAIRN_DEVICE names '{name}', which no plugin provides.", suggest(name, offers)
            )
        present = [offer for offer in offers.values() if offer.present()]
        if not present:
            raise StartupError(
                "No plugin provides a device that this host has.", how_to_get("vllm-cairn-cpu")
            )
        return max(present, key=lambda offer: (offer.priority, offer.name))

    def _register(self, plugin: Plugin) -> None:
        remedy = f"Repair or uninstall {plugin.package}, or set CAIRN_PLUGINS=-{plugin.name}."
        try:
            module = plugin.entry_point.load()
        except Exception as error:
            raise StartupError(
                f"The plugin '{plugin.name}' ({plugin.package} {plugin.version}) failed to "
                f"import: {type(error).__name__}: {str(error).rstrip('.')}.",
                remedy,
            ) from error
        try:
            self._manager.register(module, plugin.name)
        except pluggy.PluginValidationError as error:
            detail = " ".join(str(error).split())
            raise StartupError(f"{plugin.package} has a faulty hook: {detail}.", remedy) from None
        for hook in self.hooks_of(plugin):
            if hook not in _HOOKS:
                raise StartupError(
                    f"{plugin.package} implements '{hook}', which is not a hook.",
                    f"{suggest(hook, _HOOKS)} {remedy}",
                )


def _offers_by_name(offers: Iterable[DeviceOffer]) -> dict[str, DeviceOffer]:
    return {offer.name: offer for offer in offers}


def how_to_get(package: str) -> str:
    """The remedy for a plugin that is needed but not in use."""
    for plugin, absence in current().stranded.items():
        if plugin.package == package:
            return f"{package} is installed but cannot be used, because {absence.cause}"
    for plugin in discovery.installed().values():
        if plugin.package == package:
            return f"{package} is installed but switched off: let CAIRN_PLUGINS use {plugin.name}."
    return f"Install {package}."


def current() -> Composition:
    """The plugins that this process's environment selects."""
    return _compose(os.environ.get("CAIRN_PLUGINS", ""), tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _compose(selection: str, search_path: tuple[str, ...]) -> Composition:
    from vllm_cairn import _defaults

    return Composition(discovery.select(discovery.installed(), selection), _defaults)
