"""Operations, and the kernels with which devices speed them up."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, ParamSpec, TypeVar

import attrs

from vllm_cairn.errors import StartupError, suggest

__all__ = [
    "Composite",
    "Kernel",
    "Operation",
    "install_kernels",
    "kernel_calls",
    "objections",
    "operations",
    "other_kernels",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_log = logging.getLogger("vllm.cairn")
_CORE_MODULES = "vllm_cairn.ops", "vllm_cairn._sampling_ops", "vllm_cairn.collectives"

# One table per process, as vLLM's layer registries are.
_defined: dict[str, Operation[..., Any]] = {}
_installed: dict[Operation[..., Any], list[Kernel]] = {}
_calls: defaultdict[str, Counter[str]] = defaultdict(Counter)
_objected: dict[str, str] = {}
_silent = False


@attrs.frozen
class Kernel:
    """An implementation of an operation, which the statistics count under `name`.

    `operation` is the `Operation`, or its name: bare for one of core's, and "module:function" for
    a plugin's. `run` and `accepts` take its arguments. A call that is not accepted goes to the
    kernel of the next lower `priority`, and at last to the portable definition. A kernel must
    decline a weight format or an attention variant that it does not know.

    An accepted call is passed on too if `objection` returns a reason for it, which is logged once
    if no other kernel takes the call. That names a setting that the user can change, and the value
    that would do.
    """

    operation: str | Operation[..., Any]
    name: str
    run: Callable[..., Any]
    accepts: Callable[..., bool] = lambda *arguments: True
    objection: Callable[..., str | None] | None = None
    priority: int = attrs.field(default=0, kw_only=True)

    @property
    def package(self) -> str:
        """The top-level module of its operation. Finding that out imports nothing."""
        name = getattr(self.operation, "qualified_name", str(self.operation))
        return name.replace(":", ".").partition(".")[0] if ":" in name else "vllm_cairn"

    @property
    def target(self) -> Operation[..., Any]:
        """The operation that it implements. If there is none, that is a `StartupError`."""
        if isinstance(name := self.operation, Operation):
            return name
        if name not in _defined:
            for module in [name.partition(":")[0]] if ":" in name else _CORE_MODULES:
                with suppress(ModuleNotFoundError):
                    import_module(module)
        if name not in _defined:
            namesakes = (full for full, each in _defined.items() if each.name == name)
            remedy = suggest(next(namesakes, name), _defined)
            form = "" if ":" in name else " A plugin's operation is named module:function."
            raise StartupError(f"There is no operation '{name}'.", remedy + form)
        return _defined[name]


class Operation(Generic[_Arguments, _Result]):
    """A decorator that lets kernels replace a plain PyTorch function, its portable definition.

    Callers pass every argument, by position.
    """

    def __init__(self, portable: Callable[_Arguments, _Result]) -> None:
        self.portable = portable
        self.name = self.qualified_name = portable.__name__
        if portable.__module__ not in _CORE_MODULES:
            self.qualified_name = f"{portable.__module__}:{self.name}"
        self.__doc__ = portable.__doc__
        _defined[self.qualified_name] = self

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        objection = None
        for kernel in _installed.get(self, ()):
            if not kernel.accepts(*args, **kwargs):
                continue
            if kernel.objection and (reason := kernel.objection(*args, **kwargs)):
                objection = objection or reason
                continue
            _calls[self.name][kernel.name] += 1
            result: _Result = kernel.run(*args, **kwargs)
            return result
        if objection:
            self._report(objection)
        self._count_fall_back()
        return self.portable(*args, **kwargs)

    def _report(self, objection: str) -> None:
        if self.name not in _objected and not _silent:
            _log.warning("%s runs as slower portable PyTorch: %s.", self.name, objection)
            _objected[self.name] = objection

    def _count_fall_back(self) -> None:
        if not (_calls[self.name]["portable"] or self.name in _objected or _silent):
            _log.info("No kernel takes this %s, so it runs as portable PyTorch.", self.name)
        _calls[self.name]["portable"] += 1


class Composite(Operation[_Arguments, _Result]):
    """An `Operation` that only calls others, so that running it without a kernel is no fall-back.

    A device may still fuse or overlap the parts. Only calls of such a kernel are counted.
    """

    def _count_fall_back(self) -> None:
        pass


def operations() -> list[Operation[..., Any]]:
    """Those whose modules this process has imported."""
    return list(_defined.values())


def install_kernels(kernels: Iterable[Kernel]) -> None:
    """Replace this process's kernels, less those for packages that are not installed."""
    _installed.clear()
    _calls.clear()
    _objected.clear()
    for kernel in sorted(kernels, key=lambda each: -each.priority):
        if not isinstance(kernel.operation, str) or find_spec(kernel.package):
            _installed.setdefault(kernel.target, []).append(kernel)


@contextmanager
def other_kernels(kernels: Iterable[Kernel]) -> Iterator[None]:
    """Within the block, use only `kernels`. Their calls are counted apart, and never logged."""
    global _installed, _calls, _objected, _silent
    before = _installed, _calls, _objected, _silent
    _installed, _calls, _objected, _silent = {}, defaultdict(Counter), {}, True
    try:
        install_kernels(kernels)
        yield
    finally:
        _installed, _calls, _objected, _silent = before


def objections() -> dict[str, str]:
    """By operation, the first `Kernel.objection` that left a call to the portable definition."""
    return dict(_objected)


def kernel_calls() -> dict[str, dict[str, int]]:
    """Calls by operation, then by kernel or "portable". Replayed calls are not counted."""
    return {operation: dict(calls) for operation, calls in _calls.items()}
