"""The error that ends start-up."""

from __future__ import annotations

from collections.abc import Iterable


class StartupError(RuntimeError):
    """The engine cannot start as asked. `vllm serve` prints it without a traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"

    @staticmethod
    def raise_all(faults: Iterable[StartupError]) -> None:
        """Raise one error that lists all of `faults`, if there are any."""
        single = (each for fault in faults for each in getattr(fault, "_faults", [fault]))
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
