"""`cairn doctor --upstream`: what the installed packages rely on in vLLM, and what has moved."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import attrs
import importlib_metadata

from vllm_cairn import StartupError
from vllm_cairn.startup import installed
from vllm_cairn_devtools._upstream_fields import unclassified
from vllm_cairn_devtools._upstream_source import Module, Sources
from vllm_cairn_devtools._upstream_uses import Use, Uses


@attrs.frozen
class Reliance:
    package: str
    file: Path
    use: Use


def run() -> int:
    """Print the to-do list of an upgrade, and return the exit status."""
    packages = installed_packages()
    reliances = survey(packages)
    faults = defaultdict(set)
    for each in reliances:
        if each.use.fault:
            faults[each.use.name, each.use.fault].add((each.package, each.file, each.use.line))
    for (name, fault), users in sorted(faults.items()):
        print(f"{name} {fault}")
        for package, file, line in sorted(users):
            print(f"    {package}  {file}:{line}")
    new = list(unclassified(Sources()))
    for name, file, line in new:
        print(f"{name} is a field that Cairn has not classified\n    vllm  {file}:{line}")
    moved = len({name for name, _ in faults})
    print(
        f"Core and {len(packages) - 1} plugins rely on {count_names(reliances)} names of vLLM "
        f"{importlib_metadata.version('vllm')}. Moved: {moved or 'none'}. "
        f"Unclassified fields: {len(new) or 'none'}."
    )
    return int(bool(faults or new))


def installed_packages() -> dict[str, set[str]]:
    """The entry modules of core and of every plugin, whether or not it is switched on."""
    packages = defaultdict(set, {"vllm-cairn": {"vllm_cairn"}})
    for plugin in installed().values():
        packages[plugin.package].add(plugin.entry_point.module)
    return dict(packages)


def count_names(reliances: Iterable[Reliance]) -> int:
    return len({each.use.name for each in reliances})


def survey(packages: Mapping[str, Iterable[str]]) -> list[Reliance]:
    sources = Sources()
    try:
        if not (vllm := sources.find("vllm")):
            raise StartupError("vLLM is not installed.", "Install the release to check against.")
        modules = [
            (package, module)
            for package, entries in packages.items()
            for module in {m for entry in entries for m in _modules(sources, package, entry)}
        ]
        uses = Uses(_Callers(vllm, [module for _, module in modules]).mention)
        return [Reliance(package, m.path, use) for package, m in modules for use in uses.of(m)]
    except SyntaxError as error:
        raise StartupError(
            f"{error.filename}:{error.lineno} is not valid for this Python: {error.msg}.",
            "Repair or uninstall its package.",
        ) from None


def _modules(sources: Sources, package: str, entry: str) -> Iterator[Module]:
    """All of the outermost package around `entry`, other than a namespace that others share."""
    parts = entry.split(".")
    around = (sources.find(".".join(parts[: n + 1])) for n in range(len(parts)))
    top = next((each for each in around if each and each.path.exists()), None)
    if not top:
        raise StartupError(
            f"{package} names the module {entry}, whose source is not there.",
            f"Repair or uninstall {package}.",
        )
    yield top
    for file in top.path.parent.rglob("*.py") if top.path.stem == "__init__" else ():
        inner = file.relative_to(top.path.parent).with_suffix("").parts
        if module := sources.find(".".join([top.name, *inner]).removesuffix(".__init__")):
            yield module


class _Callers:
    """Knows which names of methods are mentioned, after a dot or in quotes."""

    def __init__(self, vllm: Module, modules: Iterable[Module]) -> None:
        self._vllm = vllm
        self._ours: set[object] = set()
        for node in (node for module in modules for node in ast.walk(module.node)):
            match node:
                case ast.Attribute(value=ast.Call(func=ast.Name("super"))):
                    pass  # An override's call of what it overrides is no caller.
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    self._ours.add(name)

    @cached_property
    def _theirs(self) -> set[bytes]:
        mention = re.compile(rb"[.\"'](\w+)")
        files = self._vllm.path.parent.rglob("*.py")
        return {name for file in files for name in mention.findall(file.read_bytes())}

    def mention(self, name: str) -> bool:
        return name in self._ours or name.encode() in self._theirs
