"""Reading `--additional-config` into the classes that plugins declared."""

import json
import os
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from vllm_cairn._compose.composition import Composition
from vllm_cairn.errors import StartupError, suggest

# vLLM itself writes these into additional_config.
_VLLM_KEYS = {"gdn_prefill_backend", "kda_prefill_backend", "kda_decode_backend"}

_JSON_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict: "an object",
    types.NoneType: "null",
}


def read_options(
    plugins: Composition, given: Mapping[str, Any]
) -> tuple[dict[type, Any], list[StartupError]]:
    """An instance of each declared class, and the faults, whose values are left at the default."""
    owners: dict[str, type] = plugins.roles("cairn_options", "option '{}'", _by_key)
    given = {key: value for key, value in given.items() if key not in _VLLM_KEYS}
    for declared in set(owners.values()):
        given = _unnested(given, declared)
    faults = list(_unknown(given, owners, "", lambda key: plugins.hint("options", key)))
    options = {}
    for declared in dict.fromkeys(owners.values()):
        own = {key: value for key, value in given.items() if owners.get(key) is declared}
        options[declared] = _build(declared, own, "", faults)
    return options, faults


def _by_key(classes: Iterable[type]) -> dict[str, type]:
    return {field.name: declared for declared in classes for field in attrs.fields(declared)}


def _unnested(given: Mapping[str, Any], declared: type) -> dict[str, Any]:
    """Move to the top level the keys that were given under their field's "parent"."""
    moved = dict(given)
    for key, field in attrs.fields_dict(declared).items():
        parent = field.metadata.get("parent", "")
        if isinstance(moved.get(parent), dict) and key in moved[parent]:
            siblings = dict(moved.pop(parent))
            moved[key] = siblings.pop(key)
            if siblings:
                moved[parent] = siblings
    return moved


def _unknown(
    given: Iterable[str], known: Iterable[str], prefix: str, hint: Callable[[str], str | None]
) -> Iterator[StartupError]:
    for key in given:
        if key not in known:
            cause = f"--additional-config has '{prefix}{key}', which no plugin in use reads."
            yield StartupError(cause, hint(key) or suggest(key, known))


def _build(
    declared: type, given: Mapping[str, Any], prefix: str, faults: list[StartupError]
) -> Any:
    annotations, fields = typing.get_type_hints(declared), attrs.fields_dict(declared)
    faults += _unknown(given, fields, prefix, lambda key: None)
    values = {}
    for key, field in fields.items():
        annotation = annotations[key]
        if key not in given:
            try:
                if (name := field.metadata.get("variable", "")) in os.environ:
                    values[key] = _from_variable(name, annotation)
            except StartupError as fault:
                faults.append(fault)
        elif not _fits(value := given[key], annotation):
            shown = json.dumps(value, default=repr)
            cause = f"--additional-config sets '{prefix}{key}' to {shown}."
            faults.append(StartupError(cause, f"It must be {_describe(annotation)}."))
        elif attrs.has(annotation):
            values[key] = _build(annotation, value, f"{prefix}{key}.", faults)
        else:
            values[key] = value
    try:
        return declared(**values)
    except (TypeError, ValueError) as error:
        cause = f"--additional-config has a bad value: {error.args[0]}."
        faults.append(StartupError(cause, "Change or remove it."))
    try:
        return declared()
    except (TypeError, ValueError):  # It has no defaults to go on with.
        StartupError.raise_all(faults)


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
