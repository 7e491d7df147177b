"""Whether a call or an override still fits a signature in vLLM's source."""

import ast
from inspect import Parameter, Signature

from vllm_cairn_devtools._upstream_source import (
    RECORDS,
    Class,
    Function,
    Method,
    Value,
    last_name,
    member,
)

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_REST = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def signature_of(value: Value) -> tuple[str, Signature] | None:
    """The name of what a call of `value` runs, and what it takes."""
    match value:
        case Function():
            return value.name, _declared(value, skip=0)
        case Method(function):
            return function.name, _declared(function, skip=1)
        case Class():
            for owner in value.lineage:
                if "__new__" in owner.bindings:
                    continue
                if "__init__" in owner.bindings:
                    found = member(owner, "__init__")
                    maker = found and found.value
                    return signature_of(Method(maker)) if isinstance(maker, Function) else None
                if _is_record(owner):
                    return (owner.name, _fields(owner)) if owner.is_known else None
    return None


def call_misfit(call: ast.Call, signature: Signature) -> str | None:
    plain = [each for each in call.args if not isinstance(each, ast.Starred)]
    named = {each.arg: None for each in call.keywords if each.arg}
    complete = len(plain) + len(named) == len(call.args) + len(call.keywords)
    try:
        signature.bind_partial(*plain, **named)  # First: a renamed argument is also a missing one.
        if complete:
            signature.bind(*plain, **named)
    except TypeError as error:
        return str(error)
    return None


def override_misfit(ours: Signature, theirs: Signature) -> str | None:
    """vLLM may pass all that its own method takes, and need pass no more."""
    taken = [each for each in theirs.parameters.values() if each.kind not in _REST]
    positional = [each.name for each in taken if each.kind in _POSITIONAL]
    named = {each.name: None for each in taken if each.kind not in _POSITIONAL}
    open_ended = len(taken) < len(theirs.parameters)
    try:
        (ours.bind_partial if open_ended else ours.bind)(*positional, **named)
    except TypeError as error:
        return str(error)
    return None


def _declared(function: Function, skip: int) -> Signature:
    given = function.node.args
    positional = [*given.posonlyargs, *given.args]
    required = len(positional) - len(given.defaults)
    found = [
        _parameter(each.arg, Parameter.POSITIONAL_OR_KEYWORD, optional=n >= required)
        for n, each in enumerate(positional)
    ][skip:]
    if given.vararg:
        found.append(Parameter(given.vararg.arg, Parameter.VAR_POSITIONAL))
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found.append(_parameter(each.arg, Parameter.KEYWORD_ONLY, optional=default is not None))
    if given.kwarg:
        found.append(Parameter(given.kwarg.arg, Parameter.VAR_KEYWORD))
    return Signature(found)


def _is_record(kind: Class) -> bool:
    """Whether its constructor is made from its annotations. `config` is vLLM's own dataclass."""
    decorators = set(map(last_name, kind.node.decorator_list))
    bases = {last_name(base) for each in kind.lineage for base in each.node.bases}
    return bool(decorators & {"config", "dataclass"} or bases & RECORDS)


def _fields(record: Class) -> Signature:
    found: dict[str, Parameter] = {}
    for owner in filter(_is_record, reversed(record.lineage)):
        header = [*owner.node.decorator_list, *owner.node.keywords]
        by_name = any("kw_only=True" in ast.unparse(each) for each in header)
        for node in owner.node.body:
            if not isinstance(node, ast.AnnAssign) or last_name(node.annotation) == "ClassVar":
                continue
            if last_name(node.annotation) == "KW_ONLY":
                by_name = True
                continue
            default = ast.unparse(node.value) if node.value else ""
            if "init=False" not in default:
                keyword = by_name or "kw_only=True" in default
                kind = Parameter.KEYWORD_ONLY if keyword else Parameter.POSITIONAL_OR_KEYWORD
                name = last_name(node.target)
                found[name] = _parameter(name, kind, optional=bool(default))
    ordered = sorted(found.values(), key=lambda each: each.kind)
    # pydantic lets a required field follow an optional one.
    return Signature(ordered, __validate_parameters__=False)


class _Default:
    def __repr__(self) -> str:
        return "..."


def _parameter(name: str, kind: int, optional: bool) -> Parameter:
    return Parameter(name, kind, default=_Default() if optional else Parameter.empty)  # type: ignore[arg-type]
