"""Operations, and the kernels with which devices speed them up."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

import attrs

__all__ = ["Composite", "Kernel", "Operation", "install_kernels", "kernel_calls", "other_kernels"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_log = logging.getLogger("vllm.cairn")

# One table per process, as vLLM's layer registries are.
_installed: dict[str, list[Kernel]] = {}
_calls: defaultdict[str, Counter[str]] = defaultdict(Counter)
_objected: set[str] = set()
_silent = False


@attrs.frozen
class Kernel:
    """A device's implementation of the operation named `operation`.

    `run` and `accepts` take the operation's arguments. What a kernel does not accept goes to the
    next kernel, and at last to the portable definition. So does a call that it accepts, if its
    `objection` returns a reason: a setting that the user can change, and the value that would do.
    That is logged once.
    """

    operation: str
    name: str
    run: Callable[..., Any]
    accepts: Callable[..., bool] = lambda *arguments: True
    objection: Callable[..., str | None] | None = None


class Operation(Generic[_Arguments, _Result]):
    """Makes an operation of a plain PyTorch function, which is its portable definition.

    The function's name is the operation's name. Callers pass every argument, by position.
    """

    def __init__(self, portable: Callable[_Arguments, _Result]) -> None:
        self.portable = portable
        self.name = portable.__name__
        self.__doc__ = portable.__doc__

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        for kernel in _installed.get(self.name, ()):
            if not kernel.accepts(*args, **kwargs):
                continue
            if kernel.objection and (reason := kernel.objection(*args, **kwargs)):
                self._report(reason)
                continue
            _calls[self.name][kernel.name] += 1
            result: _Result = kernel.run(*args, **kwargs)
            return result
        self._count_fall_back()
        return self.portable(*args, **kwargs)

    def _report(self, objection: str) -> None:
        if self.name not in _objected and not _silent:
            _log.warning("%s runs as slower portable PyTorch: %s.", self.name, objection)
            _objected.add(self.name)

    def _count_fall_back(self) -> None:
        if not (_calls[self.name]["portable"] or self.name in _objected or _silent):
            _log.info("No kernel takes this %s, so it runs as portable PyTorch.", self.name)
        _calls[self.name]["portable"] += 1


class Composite(Operation[_Arguments, _Result]):
    """An operation that leaves its arithmetic to others, so that it lacks nothing without a kernel.

    A device may still fuse or overlap the parts. Only such calls are counted.
    """

    def _count_fall_back(self) -> None:
        pass


def install_kernels(kernels: Iterable[Kernel]) -> None:
    """Replace this process's kernels. The worker does it at start-up; a test may too."""
    _installed.clear()
    _calls.clear()
    _objected.clear()
    for kernel in kernels:
        _installed.setdefault(kernel.operation, []).append(kernel)


@contextmanager
def other_kernels(kernels: Iterable[Kernel]) -> Iterator[None]:
    """Use only these in the block, whose calls are counted apart and never logged."""
    global _installed, _calls, _objected, _silent
    before = _installed, _calls, _objected, _silent
    _installed, _calls, _objected, _silent = {}, defaultdict(Counter), set(), True
    try:
        install_kernels(kernels)
        yield
    finally:
        _installed, _calls, _objected, _silent = before


def kernel_calls() -> dict[str, dict[str, int]]:
    """Calls by operation, then by kernel or "portable". Replayed calls are not counted."""
    return {operation: dict(calls) for operation, calls in _calls.items()}
