"""The selected plugins, and the rules by which their answers combine."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.resources import files
from types import ModuleType
from typing import Any, TypeVar

import pluggy

from vllm_cairn._compose.discovery import CORE, Plugin, Selection
from vllm_cairn.errors import StartupError, suggest

_Provider = TypeVar("_Provider")

CLASS_HOOKS = {
    "cairn_quantizations": "quantization method",
    "cairn_drafters": "speculative method",
    "cairn_models": "model",
    "cairn_connectors": "KV connector",
}


class Composition:
    """The plugins in use. It calls their hooks, and no result depends on the order of installing.

    A `noun` names a role in messages, and is formatted with the role's key.
    """

    def __init__(self, selection: Selection, specs: ModuleType, builtin: ModuleType) -> None:
        self.selection = selection
        self._manager = pluggy.PluginManager("cairn")
        self._manager.add_hookspecs(specs)
        self._manager.register(builtin, CORE)
        self._hooks = [name for name in vars(specs) if name.startswith("cairn_")]
        self._packages = {CORE: CORE} | {each.name: each.package for each in selection.plugins}
        for plugin in selection.plugins:
            self._register(plugin)

    def hooks_of(self, name: str) -> list[str]:
        """The hooks that the plugin of this name implements."""
        callers = self._manager.get_hookcallers(self._manager.get_plugin(name))
        return sorted(caller.name for caller in callers or ())

    def implementations(
        self, hook: str, **arguments: object
    ) -> Iterator[tuple[str, Callable[[], Any]]]:
        """Each package that implements `hook`, with a function that calls it."""
        # pluggy's own call would not say who answered, and conflicts must name the packages.
        for each in getattr(self._manager.hook, hook).get_hookimpls():
            taken = (arguments[name] for name in each.argnames)
            yield self._packages[each.plugin_name], functools.partial(each.function, *taken)

    def call(self, hook: str, **arguments: object) -> Iterator[tuple[str, Any]]:
        """Each answer that is not None, with the package that gave it."""
        for package, ask in self.implementations(hook, **arguments):
            if (answer := ask()) is not None:
                yield package, answer

    def offers(self, hook: str, **arguments: object) -> list[tuple[str, Any]]:
        """For a hook that returns several objects: each of them, with its package."""
        answers = sorted(self.call(hook, **arguments), key=lambda answer: answer[0])
        return [(package, item) for package, answer in answers for item in answer]

    def ordered(self, hook: str, **arguments: object) -> tuple[Any, ...]:
        """The objects of `offers`, sorted by their `order` and then by package."""
        items = (item for _, item in self.offers(hook, **arguments))
        return tuple(sorted(items, key=lambda item: item.order))

    def roles(
        self,
        hook: str,
        noun: str,
        by_name: Callable[[Any], Mapping[Any, Any]] = dict,
        **arguments: object,
    ) -> dict[Any, Any]:
        """The holder of each role, of which `by_name` makes a mapping from one answer.

        A plugin's holder replaces core's, and two plugins' are a `StartupError`.
        """
        holders, owners = {}, dict[Any, str]()
        for package, answer in self.call(hook, **arguments):
            for role, holder in by_name(answer).items():
                if package != CORE and owners.get(role, CORE) != CORE:
                    first, second = sorted((owners[role], package))
                    raise StartupError(
                        f"{first} and {second} both provide the {noun.format(role)}.",
                        "Uninstall one of them, or leave it out with CAIRN_PLUGINS.",
                    )
                if package != CORE or role not in holders:
                    holders[role], owners[role] = holder, package
        return holders

    def classes(self, hook: str) -> dict[str, str]:
        """The roles of a hook that returns {name: "module:Class"}, such as `cairn_models`."""
        return self.roles(hook, f"{CLASS_HOOKS[hook]} '{{}}'")

    def one(self, hook: str, noun: str, **arguments: object) -> Any:
        """The holder of a hook's only role, or None."""
        return self.roles(hook, noun, lambda answer: {"": answer}, **arguments).get("")

    @staticmethod
    def best(offers: Iterable[tuple[str, _Provider]], what: str) -> _Provider | None:
        """The provider with the highest `priority` among these `offers`, or None if there are none.

        If several packages share that priority, the `StartupError` says that they provide `what`.
        """
        ranked = [(getattr(item, "priority", 0), package, item) for package, item in offers]
        highest = max((priority for priority, *_ in ranked), default=0)
        winners = [(package, item) for priority, package, item in ranked if priority == highest]
        if len(packages := sorted({package for package, _ in winners})) > 1:
            raise StartupError(
                f"{' and '.join(packages)} both provide {what} with priority {highest}.",
                "Give one of them another priority, or leave it out with CAIRN_PLUGINS.",
            )
        return winners[0][1] if winners else None

    def features(self) -> set[str]:
        """The names that the plugins return from `cairn_features`."""
        return set(self.roles("cairn_features", "feature '{}'", dict.fromkeys))

    def hint(self, section: str, name: str) -> str | None:
        """The remedy for lacking `name`, if one of Cairn's own packages has it in `section`."""
        if (package := catalogue()[section].get(name)) is None:
            return None
        for plugin, absence in self.selection.stranded.items():
            if plugin.package == package:
                return f"{package} is installed but cannot be used, because {absence.cause}"
        for plugin in (each for each in self.selection.left_out if each.package == package):
            return f"{package} is installed but switched off: let CAIRN_PLUGINS use {plugin.name}."
        return None if package in self._packages.values() else f"Install {package}."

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
        for hook in self.hooks_of(plugin.name):
            own = (e for e in getattr(self._manager.hook, hook).get_hookimpls())
            each = next(each for each in own if each.plugin_name == plugin.name)
            if hook not in self._hooks and not each.optionalhook:
                raise StartupError(
                    f"{plugin.package} implements '{hook}', which is not a hook.",
                    f"{suggest(hook, self._hooks)} {remedy}",
                )
            if each.wrapper or each.hookwrapper:
                raise StartupError(
                    f"{plugin.package} wraps '{hook}', but hooks only hand objects over.",
                    f"Use a stage, a filter or a weight transform to wrap behaviour. {remedy}",
                )


@functools.cache
def catalogue() -> dict[str, Any]:
    """What Cairn's own packages provide, for hints, and which settings of vLLM have no effect."""
    table: dict[str, Any] = json.loads((files(__package__) / "catalogue.json").read_bytes())
    return table
