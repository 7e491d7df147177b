"""`cairn new-plugin`."""

import re
import shlex
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from string import Template

import attrs
import importlib_metadata
from packaging.version import Version

from vllm_cairn import StartupError
from vllm_cairn.startup import installed

CORE = "vllm-cairn"
_TEMPLATES = Path(__file__).with_name("templates")
# With a longer name, lines of the templates would outgrow their formatter's limit.
_LONGEST_NAME = 24


@attrs.frozen
class _Kind:
    """Cairn's plugins that it `requires`, and those that its tests need besides."""

    description: str
    requires: tuple[str, ...]
    tested_with: tuple[str, ...]


KINDS = {
    "model": _Kind("A model architecture", ("paged",), ("cpu", "graphs", "pp")),
    "drafter": _Kind("A speculative method", ("verify",), ("cpu", "graphs", "paged")),
    "attention": _Kind("Causal attention", (), ("cpu", "graphs")),
    "quant": _Kind("A quantization method", (), ("cpu", "graphs", "paged")),
}


def new_plugin(folder: Path, kind: str, name: str | None) -> None:
    """Write a package into `folder`. Unless it is given, the plugin's `name` is the folder's."""
    name = _checked_name(folder.resolve().name if name is None else name, kind)
    words = _words(name, KINDS[kind])
    words["introduction"] = _filled(_TEMPLATES / kind / "introduction.md", words)
    files = {path: _filled(template, words) for path, template in _templates(kind, words["module"])}
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise StartupError(
                f"{folder} exists, and is not an empty folder.", "Name a new or empty one."
            )
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise StartupError(
            f"{folder} cannot be written: {error.strerror}.", "Name a folder that you may write to."
        ) from error
    place = shlex.quote(str(folder.resolve()))
    print(f"Wrote {words['package']}. Install it beside Cairn and its test kit, and test it:")
    print(f"  uv pip install --no-deps --editable {place}")
    print(f"  pytest {place}")


def _checked_name(given: str, kind: str) -> str:
    name = given.replace("-", "_").removeprefix("vllm_cairn_")
    if len(name) > _LONGEST_NAME or not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise StartupError(
            f"'{given}' cannot be a plugin's name.",
            f"Give --name up to {_LONGEST_NAME} lower-case letters and digits that start with a "
            "letter, with single hyphens or underscores between words.",
        )
    taken = {plugin.name: plugin.package for plugin in installed().values()}
    for used in "testkit", *KINDS[kind].requires, *KINDS[kind].tested_with:
        taken.setdefault(used, f"{CORE}-{used}")
    if kind == "model" and _is_in_transformers(name):
        taken[name] = "a model of transformers"
    if name in taken:
        raise StartupError(f"The name '{name}' is taken by {taken[name]}.", "Give another --name.")
    return name


def _is_in_transformers(model_type: str) -> bool:
    """By its files, because importing it takes seconds."""
    spec = find_spec("transformers")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(Path(folder, "models", model_type).is_dir() for folder in folders)


def _words(name: str, kind: _Kind) -> dict[str, str]:
    """What stands for each `$word` of the templates."""
    required = [_bounded(CORE), *(_bounded(f"{CORE}-{each}") for each in kind.requires)]
    for_tests = [_bounded(f"{CORE}-{each}") for each in (*kind.tested_with, "testkit")]
    others = [line for line in importlib_metadata.requires(CORE) or () if ";" not in line]
    return {
        "name": name,
        "Name": "".join(word.capitalize() for word in name.split("_")),
        "module": f"vllm_cairn_{name}",
        "package": f"{CORE}-{name.replace('_', '-')}",
        "description": kind.description,
        "dependencies": "\n".join(f'    "{each}",' for each in required),
        "cairn_packages": " \\\n".join(f'    "{each}"' for each in required + for_tests),
        "other_packages": "\n".join(f"    {each}" for each in others),
    }


def _filled(template: Path, words: Mapping[str, str]) -> str:
    return Template(template.read_text(encoding="utf-8")).substitute(words)


def _bounded(package: str) -> str:
    """The versions with the API of the installed one. An absent plugin goes by core's."""
    try:
        version = Version(importlib_metadata.version(package))
    except importlib_metadata.PackageNotFoundError:
        version = Version(importlib_metadata.version(CORE))
    limit = version.major + 1 if version.major else f"0.{version.minor + 1}"
    return f"{package}>={version.major}.{version.minor},<{limit}"


def _templates(kind: str, module: str) -> Iterator[tuple[Path, Path]]:
    """Each file's place in the package, and its template."""
    for root in _TEMPLATES / "common", _TEMPLATES / kind:
        for template in sorted(root.rglob("*.tmpl")):
            top, *rest = template.relative_to(root).with_suffix("").parts
            yield Path(top, module, *rest) if top == "src" else Path(top, *rest), template
