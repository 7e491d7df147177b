"""Write the snapshot of the public API. With --check, fail if the API has lost any of it.

It reads the sources, so it needs no package installed and imports neither torch nor vLLM.
"""

import argparse
import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
SNAPSHOT = ROOT / "tests/public_api.txt"

Api = dict[str, list[str]]
"""The arguments of each dotted name. Those of a class are its constructor's."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Sources:
    """The modules of core, the plugins and the test kit."""

    def __init__(self, root: Path) -> None:
        self._modules: dict[str, ast.Module] = {}
        for folder in root / "core/src", root / "testkit/src", *root.glob("plugins/*/*/src"):
            for path in folder.rglob("*.py"):
                name = ".".join(path.relative_to(folder).with_suffix("").parts)
                self._modules[name.removesuffix(".__init__")] = ast.parse(path.read_bytes(), path)

    def api(self) -> Api:
        api: Api = {}
        for module, tree in self._modules.items():
            if all(map(_is_public, module.split("."))):
                api[module] = []
                own = [name for name, node in _definitions(tree.body) if not _is_hookimpl(node)]
                for name in filter(_is_public, [*own, *_exported(tree)]):
                    api.update(self._described(f"{module}.{name}", *self._find(module, name)))
        return dict(sorted(api.items()))

    def _find(self, module: str, name: str) -> tuple[str, ast.AST | None]:
        """Where a name of `module` is defined, and how. None if that is outside these sources."""
        tree = self._modules.get(module, ast.Module([], []))
        if node := dict(_definitions(tree.body)).get(name):
            return module, node
        for each in ast.walk(tree):
            if isinstance(each, ast.ImportFrom) and each.module not in (None, module):
                for alias in each.names:
                    if (alias.asname or alias.name) == name:
                        return self._find(str(each.module), alias.name)
        return module, None

    def _described(
        self, path: str, module: str, node: ast.AST | None
    ) -> Iterator[tuple[str, list[str]]]:
        if not isinstance(node, ast.ClassDef):
            yield path, _arguments(node)
            return
        members = self._members(module, node)
        yield path, _arguments(members.get("__init__"))
        for name, member in members.items():
            if _is_public(name) or (name.endswith("__") and name != "__init__"):
                yield from self._described(f"{path}.{name}", module, member)

    def _members(self, module: str, node: ast.ClassDef) -> dict[str, ast.AST]:
        """With those that it inherits, so that moving one to a base class loses nothing."""
        members: dict[str, ast.AST] = {}
        for base in reversed(node.bases):
            home, parent = self._find(module, ast.unparse(base).partition("[")[0])
            if isinstance(parent, ast.ClassDef) and parent is not node:
                members |= self._members(home, parent)
        own = dict(_definitions(node.body))
        for each in ast.walk(own["__init__"]) if "__init__" in own else ():
            match each:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    members[name] = each
        return members | own


def _is_public(name: str) -> bool:
    return not name.startswith("_")


def _is_hookimpl(node: ast.AST) -> bool:
    """Only core calls those."""
    return "hookimpl" in map(ast.unparse, getattr(node, "decorator_list", ()))


def _definitions(body: Iterable[ast.stmt]) -> Iterator[tuple[str, ast.AST]]:
    for node in body:
        if isinstance(node, _Function | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                yield from ((name.id, node) for name in names if isinstance(name, ast.Name))


def _exported(tree: ast.Module) -> list[str]:
    listed = getattr(dict(_definitions(tree.body)).get("__all__"), "value", None)
    return list(ast.literal_eval(listed)) if listed else []


def _arguments(node: ast.AST | None) -> list[str]:
    if not isinstance(node, _Function):
        return []
    given = node.args
    names = [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    names += ["*"] * bool(given.vararg) + ["**"] * bool(given.kwarg)
    return [name for name in names if name not in ("self", "cls")]


def as_text(api: Api) -> str:
    return "".join(f"{' '.join([name, *arguments])}\n" for name, arguments in api.items())


def losses(snapshot: str, api: Api) -> list[str]:
    lost = []
    for name, *arguments in map(str.split, snapshot.splitlines()):
        if name not in api:
            lost.append(f"{name} is gone")
        else:
            lost += [f"{name} lacks the argument {a}" for a in arguments if a not in api[name]]
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    checks = parser.parse_args().check
    api = Sources(ROOT).api()
    if not checks:
        SNAPSHOT.write_text(as_text(api))
    elif lost := losses(SNAPSHOT.read_text(), api):
        remedy = "Restore them, or raise the package's version and run tools/public_api.py."
        sys.exit("\n  ".join(["The public API has lost these:", *lost]) + f"\n{remedy}")


if __name__ == "__main__":
    main()
