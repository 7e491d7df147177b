"""Which plugins are installed, and which of them `CAIRN_PLUGINS` selects."""

from collections.abc import Collection, Iterable, Mapping

import attrs
import importlib_metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_cairn.errors import StartupError, suggest

GROUP = "vllm_cairn"
CORE = "vllm-cairn"
ON_DEMAND = "cairn-on-demand"


@attrs.frozen(eq=False)
class Plugin:
    """An installed plugin, as its metadata describes it."""

    name: str
    package: str
    version: str
    requirements: tuple[Requirement, ...]
    entry_point: importlib_metadata.EntryPoint
    on_demand: bool
    """Whether it does nothing until it is asked for, so that serving without it is safe."""


@attrs.frozen
class Selection:
    plugins: tuple[Plugin, ...]
    stranded: Mapping[Plugin, StartupError]
    """Those `on_demand` that lack a requirement, with the error for whoever asks for them."""
    left_out: tuple[Plugin, ...] = ()
    """Every installed plugin that is not in use, for whatever reason."""


class _AbsentError(StartupError):
    """A requirement is not installed, or is left out."""


def installed() -> dict[str, Plugin]:
    """Every installed plugin, sorted by name. None is imported."""
    plugins: dict[str, Plugin] = {}
    for entry_point in importlib_metadata.entry_points(group=GROUP):
        distribution = entry_point.dist
        assert distribution is not None
        requirements = (Requirement(line) for line in distribution.requires or ())
        plugin = Plugin(
            entry_point.name,
            canonicalize_name(distribution.name),
            distribution.version,
            tuple(r for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})),
            entry_point,
            ON_DEMAND in distribution.metadata.get("Keywords", "").split(","),
        )
        if other := plugins.get(plugin.name):
            first, second = sorted((other.package, plugin.package))
            raise StartupError(
                f"{first} and {second} both install a plugin named '{plugin.name}'.",
                "Uninstall one of them.",
            )
        plugins[plugin.name] = plugin
    return dict(sorted(plugins.items()))


def select(plugins: Mapping[str, Plugin], selection: str) -> Selection:
    """The plugins that a value of `CAIRN_PLUGINS` turns on, with their requirements checked."""
    words = [word.strip() for word in selection.split(",") if word.strip()]
    wanted = [word for word in words if not word.startswith("-")]
    unwanted = [word[1:] for word in words if word.startswith("-")]
    if wanted and unwanted:
        raise StartupError(
            f"CAIRN_PLUGINS={selection} mixes plugins to use with plugins to leave out.",
            "Write either a,b for only these, or -a,-b for all but these.",
        )
    for name in wanted or unwanted:
        if name not in plugins:
            raise StartupError(
                f"CAIRN_PLUGINS names '{name}', which is not installed.", suggest(name, plugins)
            )

    chosen: set[str] = set()
    stranded: dict[Plugin, StartupError] = {}
    for name in wanted or [name for name in plugins if name not in unwanted]:
        try:
            chosen |= _with_requirements(name, plugins, unwanted)
        except _AbsentError as absence:
            if wanted or not plugins[name].on_demand:
                raise
            stranded[plugins[name]] = absence
    left_out = tuple(plugin for name, plugin in plugins.items() if name not in chosen)
    return Selection(tuple(plugins[name] for name in sorted(chosen)), stranded, left_out)


def _with_requirements(
    name: str, plugins: Mapping[str, Plugin], unwanted: Collection[str]
) -> set[str]:
    found, pending = set(), [name]
    while pending:
        plugin = plugins[pending.pop()]
        found.add(plugin.name)
        for needed in _needed_by(plugin, plugins.values()):
            if needed.name in unwanted:
                raise _AbsentError(
                    f"{plugin.package} requires {needed.package}, which CAIRN_PLUGINS leaves out.",
                    f"Remove -{needed.name} from it, or add -{plugin.name}.",
                )
            if needed.name not in found:
                pending.append(needed.name)
    return found


def _needed_by(plugin: Plugin, plugins: Iterable[Plugin]) -> list[Plugin]:
    """The plugins that `plugin` requires, once its needs among Cairn's packages prove to be met."""
    needed: list[Plugin] = []
    for requirement in plugin.requirements:
        package = canonicalize_name(requirement.name)
        providers = [other for other in plugins if other.package == package]
        if not providers and not package.startswith(CORE):
            continue
        needed += providers
        try:
            version = importlib_metadata.version(package)
        except importlib_metadata.PackageNotFoundError:
            raise _AbsentError(
                f"{plugin.package} requires {package}, which is not installed.",
                f"Install {package}, or set CAIRN_PLUGINS=-{plugin.name}.",
            ) from None
        if not requirement.specifier.contains(version, prereleases=True):
            raise StartupError(
                f"{plugin.package} {plugin.version} requires {package}{requirement.specifier}, "
                f"but {version} is installed.",
                f"Install versions that agree, or set CAIRN_PLUGINS=-{plugin.name}.",
            )
    return needed
