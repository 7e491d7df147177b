"""What a kernel's arguments must look like, if it is to stay inside their memory.

A tensor is stated as in "T?[tokens* heads width]/width":

    T        f32, i32, i64, i8, u8 or any. A capital is one of DTYPES, the same wherever it occurs.
    ?        It may be None.
    [...]    A name for each size, equal wherever it occurs, and at least 1 unless it has a star.
             A first name of "..." stands for any leading sizes.
    /width   The dimensions that must be dense, outermost first. Without the slash, all of them.

An integer is stated as a size alone, such as "experts". Every tensor must be on the CPU.
"""

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from vllm_cairn_cpu._native import DTYPES

_TENSOR = re.compile(r"(\w+)(\??)\[(.*)\](?:/(.*))?")
_FIXED = {
    "f32": torch.float32,
    "i32": torch.int32,
    "i64": torch.int64,
    "i8": torch.int8,
    "u8": torch.uint8,
}


class Signature:
    """The arguments, in order. `where` gets the sizes as attributes, for what else must hold."""

    def __init__(self, where: Callable[[Any], object] = lambda sizes: True, **stated: str) -> None:
        self._where = where
        self._stated = stated
        # Layers and steps repeat the same few shapes, so most calls cost only a look-up.
        self._misfit = functools.lru_cache(maxsize=256)(self._find_misfit)

    def fits(self, *arguments: object) -> bool:
        return not self._misfit(_describe(arguments))

    def require(self, *arguments: object) -> None:
        """For a packed weight, which the portable definition cannot take over."""
        if misfit := self._misfit(_describe(arguments)):
            raise ValueError(f"The arguments do not fit the CPU's kernel: {misfit}.")

    def _find_misfit(self, described: tuple[Any, ...]) -> str | None:
        known: dict[str, Any] = {}
        for (name, stated), found in zip(self._stated.items(), described, strict=True):
            earlier = dict(known)
            if not _matches(stated, found, known):
                return f"{name} must be {stated} with {earlier}, but is {_in_words(found)}"
        return None if self._where(SimpleNamespace(**known)) else f"they cannot have {known}"


def _describe(arguments: tuple[object, ...]) -> tuple[Any, ...]:
    return tuple(
        [
            (x.dtype, x.shape, x.stride(), x.is_cpu)
            if type(x) is not int and isinstance(x, torch.Tensor)
            else x
            for x in arguments
        ]
    )


def _in_words(found: Any) -> str:
    if not isinstance(found, tuple):
        return repr(found)
    dtype, shape, strides, on_cpu = found
    return f"{dtype} {list(shape)} with strides {strides}{'' if on_cpu else ' on another device'}"


def _matches(stated: str, found: Any, known: dict[str, Any]) -> bool:
    """It adds what it learns to `known`."""
    tensor = _TENSOR.fullmatch(stated)
    if not tensor:
        return isinstance(found, int) and _binds(stated, found, known)
    kind, optional, listed, dense = tensor.groups()
    if not isinstance(found, tuple):
        return bool(optional) and found is None
    dtype, shape, strides, on_cpu = found
    if kind.isupper():
        typed = dtype in DTYPES and known.setdefault(kind, dtype) is dtype
    else:
        typed = kind == "any" or dtype is _FIXED[kind]
    names = listed.split()
    if names[0] == "...":
        names = [f"leading{at}*" for at in range(len(shape) - len(names) + 1)] + names[1:]
        if known.setdefault("dimensions", len(shape)) != len(shape):
            return False
    if not (typed and on_cpu and len(names) == len(shape)):
        return False
    if not all(_binds(name, size, known) for name, size in zip(names, shape, strict=True)):
        return False
    plain, step = [name.rstrip("*") for name in names], 1
    for at in map(plain.index, reversed(plain if dense is None else dense.split())):
        if strides[at] != step and shape[at] != 1 and 0 not in shape:
            return False
        step *= shape[at]
    return True


def _binds(name: str, size: int, known: dict[str, Any]) -> bool:
    least = 0 if name.endswith("*") else 1
    return bool(size >= least and known.setdefault(name.rstrip("*"), size) == size)
