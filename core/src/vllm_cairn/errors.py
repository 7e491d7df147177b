"""The error that ends start-up, and help with its remedy."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

__all__ = ["StartupError", "suggest"]


class StartupError(RuntimeError):
    """The engine cannot start as asked. `vllm serve` prints it without a traceback.

    `cause` and `remedy` are whole sentences: what is wrong, and what the user can do about it.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"

    @property
    def faults(self) -> list[StartupError]:
        """The single faults that it lists, or else itself."""
        return self._faults if isinstance(self, _Several) else [self]

    @staticmethod
    def raise_all(faults: Iterable[StartupError]) -> None:
        """Raise one error that lists all of `faults`, if there are any."""
        single = (each for fault in faults for each in fault.faults)
        distinct = list({str(each): each for each in single}.values())
        if len(distinct) == 1:
            raise distinct[0]
        if distinct:
            listed = " ".join(f"({number}) {each}" for number, each in enumerate(distinct, 1))
            error = _Several(f"There are {len(distinct)} faults. {listed}", "")
            error._faults = distinct
            raise error


class _Several(StartupError):
    _faults: list[StartupError]

    def __str__(self) -> str:
        return self.cause


def suggest(name: str, known: Iterable[str]) -> str:
    """A remedy that offers the nearest of the `known` names, or else lists them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
