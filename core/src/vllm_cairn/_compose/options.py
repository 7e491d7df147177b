"""Reading `--additional-config` into the classes that plugins declared."""

import json
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from vllm_cairn._compose.composition import Composition
from vllm_cairn._compose.spelling import suggest
from vllm_cairn.errors import StartupError

_JSON_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict: "an object",
    types.NoneType: "null",
}


def read_options(composition: Composition, given: Mapping[str, Any]) -> dict[type, Any]:
    """An instance of each declared class, holding the values that the user gave."""
    owners: dict[str, type] = composition.roles("cairn_options", "option '{}'", _by_key)
    _refuse_unknown(given, owners, "")
    return {
        declared: _build(declared, {k: v for k, v in given.items() if owners[k] is declared}, "")
        for declared in dict.fromkeys(owners.values())
    }


def _by_key(classes: Iterable[type]) -> dict[str, type]:
    return {field.name: declared for declared in classes for field in attrs.fields(declared)}


def _refuse_unknown(given: Iterable[str], known: Mapping[str, object], prefix: str) -> None:
    for key in given:
        if key not in known:
            raise StartupError(
                f"--additional-config has '{prefix}{key}', which no plugin in use reads.",
                suggest(key, known),
            )


def _build(declared: type, given: Mapping[str, Any], prefix: str) -> Any:
    annotations = typing.get_type_hints(declared)
    _refuse_unknown(given, attrs.fields_dict(declared), prefix)
    values = {
        field.name: _from_variable(name, annotations[field.name])
        for field in attrs.fields(declared)
        if (name := field.metadata.get("variable", "")) in os.environ and field.name not in given
    }
    for key, value in given.items():
        annotation = annotations[key]
        if not _fits(value, annotation):
            raise StartupError(
                f"--additional-config sets '{prefix}{key}' to {json.dumps(value, default=repr)}.",
                f"It must be {_describe(annotation)}.",
            )
        nested = attrs.has(annotation)
        values[key] = _build(annotation, value, f"{prefix}{key}.") if nested else value
    try:
        return declared(**values)
    except (TypeError, ValueError) as error:
        raise StartupError(
            f"--additional-config has a bad value: {error.args[0]}.", "Change or remove it."
        ) from None


def _from_variable(name: str, annotation: Any) -> object:
    """A variable holds a number, with 0 and 1 for false and true."""
    text = os.environ[name]
    choices = typing.Literal[0, 1] if annotation is bool else annotation
    if not (text.isdecimal() and _fits(int(text), choices)):
        raise StartupError(f"{name} is '{text}'.", f"It must be {_describe(choices)}.")
    return bool(int(text)) if annotation is bool else int(text)


def _fits(value: object, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is object:
        return True
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, choice) for choice in arguments)
    if origin is typing.Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if attrs.has(annotation):
        return isinstance(value, dict)
    # Exact types, because a bool is an int to Python but not to the user.
    return type(value) is (origin or annotation) or (annotation is float and type(value) is int)


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_describe(choice) for choice in arguments)
    if origin is typing.Literal:
        *others, last = map(json.dumps, arguments)
        return f"{', '.join(others)} or {last}" if others else last
    if origin is list:
        return f"a list in which each item is {_describe(arguments[0])}"
    return _JSON_NAMES.get(origin or annotation, "an object")
