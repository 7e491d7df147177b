"""The time that the emulator takes, so that the time of the code which drives it can be told."""

import functools
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

seconds = 0.0
_is_inside = False


def emulated(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a way into the emulator."""

    @functools.wraps(function)
    def timed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        global seconds, _is_inside
        if _is_inside:
            return function(*args, **kwargs)
        _is_inside, started = True, time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            _is_inside, seconds = False, seconds + time.perf_counter() - started

    return timed
