"""Write docs/api.md. With --check, fail if it is not current or if a break is not in the changelog.

The public names are those in each module's `__all__`. griffe compares them with the release's.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"
RELEASE = "f48b628"

_SOURCES = "core/src/*", "plugins/*/*/src/*", "testkit/src/*"
_HEAD = """# Public API

Generated from each module's `__all__` by `./run python tools/public_api.py`. These names, their
public members and the [hooks](hooks.md) are [stable](plugins.md#what-is-stable). Each one's
docstring says what it returns, when it is called and what an implementation must do.
"""


def packages(root: Path) -> dict[str, griffe.Module]:
    folders = [each for pattern in _SOURCES for each in sorted(root.glob(pattern)) if each.is_dir()]
    loader = griffe.GriffeLoader(search_paths=[each.parent for each in folders])
    for folder in folders:
        loader.load(folder.name)
    loader.resolve_aliases(implicit=True, external=False)
    return {folder.name: loader.modules_collection[folder.name] for folder in folders}


def breaks(old: dict[str, griffe.Module], new: dict[str, griffe.Module]) -> Iterator[str]:
    """The path of each public name that is gone, no longer public, or takes other arguments."""
    for name, package in old.items():
        for each in griffe.find_breaking_changes(package, new[name]):
            is_value = each.kind is griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE
            if not is_value and not each.obj.name.startswith("cairn_"):  # A plugin's own hooks.
                yield each.obj.path
        for module in _public_modules(package):
            now: Any = new[name].modules.get(module.name) if module is not package else new[name]
            for member in module.members.values() if now and now.exports is not None else ():
                if member.is_public and not member.is_module and member.name not in now.exports:
                    yield f"{module.path}.{member.name}"
                elif member.is_public and member.is_class:
                    fields = _fields(member)
                    if _fields(now[member.name])[: len(fields)] != fields:
                        yield f"{module.path}.{member.name}"


def unlisted(found: Iterator[str], changelog: str) -> list[str]:
    """A row of the changelog begins with a module, and has the names within it in code spans."""
    listed = set()
    for module, names in re.findall(r"^\| `(vllm_cairn[\w.]*)` \|([^|]*)", changelog, re.MULTILINE):
        listed |= {f"{module}.{name}" for name in re.findall(r"`([\w.]+)`", names)}
    return sorted({path.removesuffix(".__init__") for path in found} - listed)


def page(new: dict[str, griffe.Module]) -> str:
    rows = (
        f"| [`{module.path}`](../{Path(str(module.filepath)).relative_to(ROOT)}) | "
        + ", ".join(f"`{name}`" for name in module.exports)
        + " |"
        for package in new.values()
        for module in _public_modules(package)
        if module.exports
    )
    return "\n".join([_HEAD, "| Module | Names |", "|---|---|", *rows]) + "\n"


def _fields(declared: Any) -> list[str]:
    """The arguments of an attrs class, whose constructor griffe does not see."""
    if not any("attrs." in str(each.value) for each in declared.decorators):
        return []
    own = (each for each in declared.members.values() if getattr(each, "annotation", None))
    return [e.name for e in own if not e.is_function and "property" not in e.labels]


def _public_modules(package: griffe.Module) -> list[griffe.Module]:
    own = (each for each in package.members.values() if isinstance(each, griffe.Module))
    return [package, *sorted((m for m in own if m.name[0] != "_"), key=lambda m: m.name)]


def _released() -> dict[str, griffe.Module]:
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return packages(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    checks, new = parser.parse_args().check, packages(ROOT)
    if not checks:
        PAGE.write_text(page(new))
    elif page(new) != PAGE.read_text():
        sys.exit("docs/api.md is out of date. Run ./run python tools/public_api.py.")
    if missing := unlisted(breaks(_released(), new), (ROOT / "CHANGELOG.md").read_text()):
        sys.exit(
            "\n".join(["These break the release, and CHANGELOG.md does not list them:", *missing])
        )


if __name__ == "__main__":
    main()
