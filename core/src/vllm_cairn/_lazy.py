"""Putting work off until its result is first needed."""

from collections.abc import Callable
from typing import TypeVar

_Value = TypeVar("_Value")


def lazy(make: Callable[[], _Value]) -> Callable[[], _Value]:
    """As `functools.cache`, which takes too long to apply in every step."""
    made: list[_Value] = []

    def get() -> _Value:
        if not made:
            made.append(make())
        return made[0]

    return get
