"""What became of one architecture."""

import enum
import json
from pathlib import Path

import attrs

TOLERANCE = 3e-3
REQUIRED_SHARE = 0.95
"""Of the comparable text architectures, this many must match."""


class Status(enum.StrEnum):
    MATCHES = "matches"
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHES = "crashes"
    INCOMPARABLE = "not compared"


@attrs.frozen
class Outcome:
    kind: str
    """What was compared: "text", "image" or "pooling"."""

    family: str
    status: Status = attrs.field(converter=Status)
    message: str = ""
    error: float | None = None
    plugins: list[str] = attrs.Factory(list)
    ascend: str = ""


class Outcomes(dict[str, Outcome]):
    """By architecture. They are kept in a file, so that some can be run again."""

    def __init__(self, file: Path) -> None:
        self._file = file
        stored = json.loads(file.read_text()) if file.exists() else {}
        super().__init__((name, Outcome(**fields)) for name, fields in stored.items())

    def record(self, name: str, outcome: Outcome) -> None:
        self[name] = outcome
        self._file.write_text(json.dumps({n: attrs.asdict(o) for n, o in self.items()}, indent=1))

    def share(self, kind: str) -> float:
        own = (each.status for each in self.values() if each.kind == kind)
        compared = [status for status in own if status is not Status.INCOMPARABLE]
        return compared.count(Status.MATCHES) / max(len(compared), 1)
