"""Finds what a module relies on in vLLM, and which of that the installed vLLM lacks."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence

import attrs

from vllm_cairn_devtools._upstream_signatures import call_misfit, override_misfit, signature_of
from vllm_cairn_devtools._upstream_source import (
    Class,
    Def,
    Function,
    Member,
    Method,
    Probe,
    Scope,
    Value,
    is_upstream,
    member,
)

_PATH = re.compile(r"(vllm(?:\.[a-z_]\w*)+)(?::(\w[\w.]*)|\.([A-Z][\w.]*))")
_FORGIVING = {"AttributeError", "ImportError", "ModuleNotFoundError", "TypeError"}


@attrs.frozen
class Use:
    name: str
    line: int
    fault: str | None = None


class Uses:
    """`is_called` says whether vLLM or a package mentions a method of that name anywhere."""

    def __init__(self, is_called: Callable[[str], bool]) -> None:
        self._is_called = is_called

    def of(self, module: Scope) -> Iterator[Use]:
        return (use for use in self._walk(module.node, module) if is_upstream(use.name))

    def _walk(self, node: ast.AST, scope: Scope) -> Iterator[Use]:
        yield from self._at(node, scope)
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                for part in ast.iter_child_nodes(node):
                    if not isinstance(part, ast.stmt):
                        yield from self._walk(part, scope)
                yield from self._block(node.body, scope.child(node))
            case ast.If() | ast.IfExp():
                yield from self._walk(node.test, scope)
                for outcome, branch in (True, node.body), (False, node.orelse):
                    steps = branch if isinstance(branch, list) else [branch]
                    uses = self._block(steps, scope)
                    yield from _under(scope.evaluate(node.test), outcome, uses)
            case ast.BoolOp(values=[first, *rest]):
                yield from self._walk(first, scope)
                uses = self._walk(ast.BoolOp(node.op, rest), scope)
                yield from _under(scope.evaluate(first), isinstance(node.op, ast.And), uses)
            case ast.Try() if _forgives([handler.type for handler in node.handlers]):
                yield from _excused(self._block([*node.body, *node.handlers], scope))
                yield from self._block([*node.orelse, *node.finalbody], scope)
            case ast.With() if _forgives([item.context_expr for item in node.items]):
                yield from _excused(self._block(node.body, scope))
            case _:
                yield from self._block(list(ast.iter_child_nodes(node)), scope)

    def _block(self, steps: Sequence[ast.AST], scope: Scope) -> Iterator[Use]:
        for n, step in enumerate(steps):
            yield from self._walk(step, scope)
            match step:
                case ast.If(test, [*_, ast.Return() | ast.Raise() | ast.Continue()]):
                    rest = self._block(steps[n + 1 :], scope)
                    yield from _under(scope.evaluate(test), False, rest)
                    return

    def _at(self, node: ast.AST, scope: Scope) -> Iterator[Use]:
        match node:
            case ast.Import():
                for alias in node.names:
                    yield from _path(scope, alias.name, [], alias.lineno)
            case ast.ImportFrom():
                for alias in node.names:
                    names = [alias.name] * (alias.name != "*")
                    yield from _path(scope, scope.module.origin(node), names, alias.lineno)
            case ast.Constant(value=str(text)) if found := _PATH.fullmatch(text):
                yield from _path(scope, found[1], (found[2] or found[3]).split("."), node.lineno)
            case ast.Attribute():
                yield from _use(scope.attribute(node), node.end_lineno or node.lineno)
            case ast.Call() if called := signature_of(scope.evaluate(node.func)):
                name, signature = called
                misfit = call_misfit(node, signature)
                fault = misfit and f"now takes {signature}, and the call fails: {misfit}"
                yield Use(name.removesuffix(".__init__"), node.lineno, fault)
            case ast.FunctionDef() | ast.AsyncFunctionDef() if isinstance(scope, Class):
                yield from self._override(node, scope)

    def _override(self, node: Def, kind: Class) -> Iterator[Use]:
        base = next((each for each in kind.ancestors if is_upstream(each.name)), None)
        if not base or node.name.startswith("__") or not kind.is_known:
            return
        ours = kind.child(node)
        assert isinstance(ours, Function)
        # A method may have a second name, for another version.
        names = [node.name, *(name for name in _assigned(kind) if kind.own(name) is ours)]
        inherited = [m for name in names if (m := kind.inherited(name)) and not m.missing]
        for theirs in inherited:
            yield Use(theirs.name, node.lineno, _override_fault(ours, theirs.value))
        # Without the old vLLM at hand, a former override shows in that nothing calls it.
        declared = "override" in ours.decorators
        if not inherited and (declared or not any(map(self._is_called, names))):
            fault = f"is gone: nothing calls the override in {kind.node.name}"
            yield Use(f"{base.name}.{node.name}", node.lineno, fault)


def _override_fault(ours: Function, theirs: Value) -> str | None:
    if "type: ignore[override]" in ours.module.lines[ours.node.lineno - 1]:
        return None  # It differs on purpose.
    own = signature_of(Method(ours) if ours.takes_self else ours)
    if ours.is_property or not own or not (base := signature_of(theirs)):
        return None
    misfit = override_misfit(own[1], base[1])
    return misfit and f"now takes {base[1]}, which the override does not: {misfit}"


def _assigned(kind: Class) -> list[str]:
    return [target.id for target, _ in kind.assignments() if isinstance(target, ast.Name)]


def _path(scope: Scope, module: str, names: list[str], line: int) -> Iterator[Use]:
    if not is_upstream(module):
        return
    value: Value = scope.module.sources.find(module)
    if not value or not names:
        yield from _use(Member(".".join([module, *names]), missing=not value), line)
    for name in names:
        found = member(value, name)
        yield from _use(found, line)
        value = found.value if found else None


def _use(found: Member | None, line: int) -> Iterator[Use]:
    if found:
        yield Use(found.name.removesuffix(".__init__"), line, "is gone" if found.missing else None)


def _forgives(clauses: Sequence[ast.expr | None]) -> bool:
    """Whether an `except` or a `suppress` among `clauses` expects a name to be absent."""
    parts = (part for clause in clauses if clause for part in ast.walk(clause))
    return any(isinstance(part, ast.Name) and part.id in _FORGIVING for part in parts)


def _under(test: Value, outcome: bool, uses: Iterator[Use]) -> Iterator[Use]:
    """The `uses` of code that runs only if `test` has that `outcome`."""
    if not isinstance(test, Probe) or test.holds == outcome:
        return uses
    return _excused(uses) if test.holds is None else iter(())


def _excused(uses: Iterator[Use]) -> Iterator[Use]:
    return (use for use in uses if not use.fault)
