"""What names in Python source stand for. Nothing is imported: on a new vLLM, that would fail."""

from __future__ import annotations

import ast
import importlib.util
import tokenize
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

import attrs

Def: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Value: TypeAlias = "Scope | Instance | Method | Probe | None"  # None is "cannot tell".

# Bases that add no attributes worth knowing, and whose source tells nothing.
RECORDS = {"NamedTuple", "Struct"}
_BARE = {"ABC", "Generic", "Protocol", "object", *RECORDS}


@attrs.frozen
class Instance:
    of: Class


@attrs.frozen
class Method:
    """A function whose first argument is already given."""

    function: Function


@attrs.frozen
class Probe:
    """A test for a version of vLLM, with its outcome if the source tells."""

    holds: bool | None = None


@attrs.frozen
class Member:
    """An attribute, under the name of what defines it, or of what would have to."""

    name: str
    value: Value = None
    missing: bool = False


def last_name(node: ast.expr) -> str:
    """`c`, of `a.b.c`, `a.c(...)` or `c[...]`."""
    match node:
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return last_name(inner)
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
    return ""


class Scope:
    def __init__(self, name: str, node: ast.AST, parent: Scope | None) -> None:
        self.name, self.node, self.parent = name, node, parent
        self._values: dict[str, Value] = {}
        self._children: dict[ast.AST, Scope] = {}

    @property
    def module(self) -> Module:
        assert self.parent
        return self.parent.module

    def child(self, node: Def | ast.ClassDef) -> Scope:
        if node not in self._children:
            kind = Class if isinstance(node, ast.ClassDef) else Function
            self._children[node] = kind(f"{self.name}.{node.name}", node, self)
        return self._children[node]

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """All inside, without the insides of functions and classes."""
        found = list(ast.iter_child_nodes(self.node))
        for node in found:
            if not isinstance(node, Def | ast.ClassDef):
                found.extend(ast.iter_child_nodes(node))
        return found

    @cached_property
    def bindings(self) -> dict[str, list[Callable[[], Value]]]:
        found = defaultdict(list)
        for name, value in self._bind():
            found[name].append(value)
        return dict(found)

    def _bind(self) -> Iterator[tuple[str, Callable[[], Value]]]:
        sources = self.module.sources
        assigned = dict(self.assignments())
        for node in self.nodes:
            match node:
                case ast.Name(ctx=ast.Store()):
                    yield node.id, assigned.get(node, lambda: None)
                case ast.Lambda():
                    yield from ((each.arg, lambda: None) for each in node.args.args)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    if not {"overload", "setter"} & set(map(last_name, node.decorator_list)):
                        yield node.name, partial(self.child, node)
                case ast.Import():
                    for alias in node.names:
                        path = alias.name if alias.asname else alias.name.partition(".")[0]
                        yield alias.asname or path, partial(sources.find, path)
                case ast.ImportFrom():
                    origin = self.module.origin(node)
                    for alias in node.names:
                        yield alias.asname or alias.name, partial(sources.get, origin, alias.name)

    def assignments(self) -> Iterator[tuple[ast.expr, Callable[[], Value]]]:
        for node in self.nodes:
            match node:
                case ast.AnnAssign():
                    yield node.target, partial(self._declared, node)
                case ast.NamedExpr():
                    yield node.target, partial(self.evaluate, node.value)
                case ast.Assign():
                    for target in node.targets:
                        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                            for part, value in zip(target.elts, node.value.elts, strict=False):
                                yield part, partial(self.evaluate, value)
                        else:
                            yield target, partial(self.evaluate, node.value)

    def _declared(self, node: ast.AnnAssign) -> Value:
        return self.instance(node.annotation) or (self.evaluate(node.value) if node.value else None)

    def own(self, name: str) -> Value:
        """What this scope binds `name` to, if its bindings agree."""
        if name not in self._values:
            self._values[name] = None  # Ends a cycle.
            values = {value() for value in self.bindings[name]}
            if not isinstance(self, Function):  # Elsewhere, one is mostly a placeholder.
                values.discard(None)
            self._values[name] = values.pop() if len(values) == 1 else None
        return self._values[name]

    def look_up(self, name: str) -> Value:
        if name in self.bindings:
            return self.own(name)
        outer = self.parent
        while isinstance(outer, Class):
            outer = outer.parent
        return outer.look_up(name) if outer else None

    def instance(self, annotation: ast.expr | None) -> Instance | None:
        """What an annotation promises, if that is one class, or that or None."""
        match annotation:
            case ast.BinOp(left=left, right=ast.Constant(value=None)):
                return self.instance(left)
            case ast.Constant(value=str(text)) if text.isidentifier():
                return self.instance(ast.Name(text))
            case ast.Subscript() if last_name(annotation) in ("Optional", "SkipValidation"):
                return self.instance(annotation.slice)
        named = annotation and self.evaluate(annotation)
        return Instance(named) if isinstance(named, Class) else None

    def evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Name():
                return self.look_up(node.id)
            case ast.Attribute():
                found = self.attribute(node)
                return found.value if found else None
            case ast.Subscript() if isinstance(generic := self.evaluate(node.value), Class):
                return generic
            case ast.UnaryOp(op=ast.Not()) if isinstance(p := self.evaluate(node.operand), Probe):
                return Probe(None if p.holds is None else not p.holds)
            case ast.BoolOp() if any(isinstance(self.evaluate(v), Probe) for v in node.values):
                return Probe()
            case ast.Compare() if "version" in ast.unparse(node).lower():
                return Probe()
            case ast.Call(func=ast.Name("hasattr"), args=[owner, ast.Constant(value=str(name))]):
                found = member(self.evaluate(owner), name)
                return Probe(not found.missing) if found else None
            case ast.Call() if "version" in last_name(node) or last_name(node) == "find_spec":
                return Probe()
            case ast.Call():
                match self.evaluate(node.func):
                    case Class() as built:
                        return Instance(built)
                    case Method(Function() as called) | (Function() as called):
                        return called.result()
        return None

    def attribute(self, node: ast.Attribute) -> Member | None:
        match node.value:
            case ast.Call(func=ast.Name("super")) if isinstance(self.parent, Class):
                return self.parent.inherited(node.attr)
        return member(self.evaluate(node.value), node.attr)


class Function(Scope):
    node: Def

    @cached_property
    def decorators(self) -> set[str]:
        return set(map(last_name, self.node.decorator_list))

    @property
    def is_property(self) -> bool:
        return any(name.endswith("property") for name in self.decorators)

    @property
    def takes_self(self) -> bool:
        return isinstance(self.parent, Class) and "staticmethod" not in self.decorators

    def result(self) -> Instance | None:
        assert self.parent
        return self.parent.instance(self.node.returns)

    def _bind(self) -> Iterator[tuple[str, Callable[[], Value]]]:
        yield from super()._bind()
        parent = self.parent
        assert parent
        given = self.node.args
        named = [*given.posonlyargs, *given.args, *given.kwonlyargs]
        if named and self.takes_self and isinstance(parent, Class):
            first = parent if "classmethod" in self.decorators else Instance(parent)
            yield named.pop(0).arg, lambda: first
        for each in named:
            yield each.arg, partial(parent.instance, each.annotation)
        yield from ((rest.arg, lambda: None) for rest in (given.vararg, given.kwarg) if rest)
        for node in self.nodes:
            match node:  # It may be of a subclass, which has more.
                case ast.Call(func=ast.Name("isinstance"), args=[ast.Name(name), _]):
                    yield name, lambda: None


class Class(Scope):
    node: ast.ClassDef

    def _bind(self) -> Iterator[tuple[str, Callable[[], Value]]]:
        yield from super()._bind()
        for method in (self.child(node) for node in self.node.body if isinstance(node, Def)):
            assigned = dict(method.assignments())
            for node in method.nodes:
                match node:
                    case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                        yield name, assigned.get(node, lambda: None)

    @cached_property
    def bases(self) -> list[Value]:
        assert self.parent
        found = [self.parent.evaluate(b) for b in self.node.bases if last_name(b) not in _BARE]
        return [base for base in found if base is not self]

    @cached_property
    def ancestors(self) -> list[Class]:
        """In the order of method resolution: a shared base comes after all that derive from it."""
        every = [a for base in self.bases if isinstance(base, Class) for a in base.lineage]
        return list(dict.fromkeys(reversed(every)))[::-1]

    @property
    def lineage(self) -> list[Class]:
        return [self, *self.ancestors]

    @property
    def is_known(self) -> bool:
        return all(isinstance(base, Class) for each in self.lineage for base in each.bases)

    def inherited(self, name: str) -> Member | None:
        return self.find(name, self.ancestors, bound=True)

    def find(self, name: str, among: list[Class], bound: bool) -> Member | None:
        for owner in among:
            if name in owner.bindings:
                value = owner.own(name)
                if isinstance(value, Function) and value.is_property:
                    value = value.result()
                elif isinstance(value, Function) and value.takes_self:
                    value = Method(value) if bound or "classmethod" in value.decorators else value
                return Member(f"{owner.name}.{name}", value)
        # `object` and named tuples have attributes that no source shows.
        if not self.is_known or name.startswith("__") or name in ("_asdict", "_fields", "_replace"):
            return None
        blamed = next((owner for owner in among if is_upstream(owner.name)), self)
        return Member(f"{blamed.name}.{name}", missing=True)


class Module(Scope):
    def __init__(self, name: str, path: Path, sources: Sources) -> None:
        text = ""
        if path.suffix == ".py" and path.exists():
            with tokenize.open(path) as file:
                text = file.read()
        super().__init__(name, ast.parse(text, path), None)
        self.path, self.sources, self.lines = path, sources, text.split("\n")

    @property
    def module(self) -> Module:
        return self

    def origin(self, node: ast.ImportFrom) -> str:
        parts = [*self.name.split("."), *["__init__"] * (self.path.stem == "__init__")]
        return ".".join([*parts[: -node.level], *filter(None, [node.module])])

    def find(self, name: str) -> Member | None:
        value = self.own(name) if name in self.bindings else None
        value = value or self.sources.find(f"{self.name}.{name}")
        if value or name in self.bindings:
            return Member(f"{self.name}.{name}", value)
        for node in self.nodes if "*" in self.bindings else ():
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                found = member(self.sources.find(self.origin(node)), name)
                if not found or not found.missing:
                    return found and attrs.evolve(found, name=f"{self.name}.{name}")
        # vLLM's lazy modules also declare their names for type checkers.
        lazy = "__getattr__" in self.bindings and "TYPE_CHECKING" not in self.bindings
        if lazy or self.path.suffix != ".py" or name.startswith("__"):
            return None
        return Member(f"{self.name}.{name}", missing=True)


class Sources:
    """The modules on this process's path, each read when it is first needed."""

    def __init__(self) -> None:
        self._modules: dict[str, Module | None] = {}

    def find(self, name: str) -> Module | None:
        if name not in self._modules:
            path = self._locate(name)
            self._modules[name] = Module(name, path, self) if path else None
        return self._modules[name]

    def get(self, module: str, name: str) -> Value:
        found = member(self.find(module), name)
        return found.value if found else None

    def _locate(self, name: str) -> Path | None:
        above, _, last = name.rpartition(".")
        if not above:
            try:
                spec = importlib.util.find_spec(name)
            except ValueError:  # It was made in memory.
                return None
            if spec and spec.submodule_search_locations:
                return Path(next(iter(spec.submodule_search_locations)), "__init__.py")
            return Path(spec.origin) if spec and spec.origin else None
        if not (package := self.find(above)) or package.path.stem != "__init__":
            return None
        folder = package.path.parent
        if (folder / f"{last}.py").exists():
            return folder / f"{last}.py"
        if any((folder / last).rglob("*.py")):  # An upgrade may leave an empty folder behind.
            return folder / last / "__init__.py"
        return next(folder.glob(f"{last}.*so"), None)


def member(owner: Value, name: str) -> Member | None:
    """None if the source cannot tell."""
    match owner:
        case Module():
            return owner.find(name)
        case Class():
            return owner.find(name, owner.lineage, bound=False)
        case Instance(kind):
            found = kind.find(name, kind.lineage, bound=True)
            dynamic = any("__getattr__" in each.bindings for each in kind.lineage)
            return None if found and found.missing and dynamic else found
    return None


def is_upstream(name: str) -> bool:
    return name.partition(".")[0] == "vllm"
