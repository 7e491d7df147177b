"""Finds vLLM's settings, request parameters, scheduler output and variables that are new."""

import ast
import re
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path

from vllm_cairn_devtools._upstream_source import Class, Sources, last_name

VARIABLES = "vllm.envs"


def classified() -> dict[str, dict[str, str]]:
    """The verdict on each field, by the full name of its class."""
    table = tomllib.loads((files(__package__) / "fields.toml").read_text("utf-8"))
    return {
        record: {name: verdict for verdict, names in verdicts.items() for name in names.split()}
        for record, verdicts in table.items()
    }


def unclassified(sources: Sources) -> Iterator[tuple[str, Path, int]]:
    """The full name, file and line of each public field that `fields.toml` lacks."""
    for path, known in classified().items():
        if path == VARIABLES:
            yield from _unclassified_variables(sources, known)
            continue
        module, _, name = path.rpartition(".")
        record = sources.get(module, name)
        if not isinstance(record, Class):
            yield f"{path}.*", Path(module.replace(".", "/") + ".py"), 1  # It has moved.
            continue
        for owner in record.lineage:
            for field, line in _fields(owner.node):
                if field not in known:
                    yield f"{path}.{field}", owner.module.path, line


def _unclassified_variables(
    sources: Sources, known: dict[str, str]
) -> Iterator[tuple[str, Path, int]]:
    if not (module := sources.find(VARIABLES)):
        yield f"{VARIABLES}.*", Path("vllm/envs.py"), 1
        return
    # They are the keys of its table of getters.
    keys = {key for node in ast.walk(module.node) for key in getattr(node, "keys", ())}
    for key in (each for each in keys if isinstance(each, ast.Constant)):
        is_variable = re.fullmatch(r"VLLM_[A-Z0-9_]+", name := str(key.value))
        if is_variable and not any(fnmatchcase(name, pattern) for pattern in known):
            yield f"{VARIABLES}.{name}", module.path, key.lineno


def _fields(record: ast.ClassDef) -> Iterator[tuple[str, int]]:
    for node in record.body:
        match node:
            # An InitVar is only handed on, to a field of another class.
            case ast.AnnAssign(ast.Name(name), annotation) if not name.startswith("_"):
                if last_name(annotation) not in ("ClassVar", "InitVar"):
                    yield name, node.lineno
