"""Finds the fields of vLLM's configuration, requests and scheduler output that are new to Cairn."""

import ast
import tomllib
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from vllm_cairn._cli.upstream_source import Class, Sources, last_name


def classified() -> dict[str, dict[str, str]]:
    """The verdict on each field, by the full name of its class."""
    table = tomllib.loads((files("vllm_cairn._adapter") / "fields.toml").read_text("utf-8"))
    return {
        record: {name: verdict for verdict, names in verdicts.items() for name in names.split()}
        for record, verdicts in table.items()
    }


def unclassified(sources: Sources) -> Iterator[tuple[str, Path, int]]:
    """The full name, file and line of each public field that `fields.toml` lacks."""
    for path, known in classified().items():
        module, _, name = path.rpartition(".")
        record = sources.get(module, name)
        if not isinstance(record, Class):
            yield f"{path}.*", Path(module.replace(".", "/") + ".py"), 1  # It has moved.
            continue
        for owner in record.lineage:
            for field, line in _fields(owner.node):
                if field not in known:
                    yield f"{path}.{field}", owner.module.path, line


def _fields(record: ast.ClassDef) -> Iterator[tuple[str, int]]:
    for node in record.body:
        match node:
            # An InitVar is only handed on, to a field of another class.
            case ast.AnnAssign(ast.Name(name), annotation) if not name.startswith("_"):
                if last_name(annotation) not in ("ClassVar", "InitVar"):
                    yield name, node.lineno
