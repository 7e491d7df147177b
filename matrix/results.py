"""What is known so far, in a file that grows by a line for each result."""

from contextlib import suppress
from pathlib import Path

import attrs
import msgspec

from matrix.features import FEATURES
from matrix.outcomes import OBSTACLES, Finding, Outcome, Status
from matrix.runs import Pair, Run, pairs_of


@attrs.frozen
class _Line:
    key: str
    run: frozenset[str]
    outcome: Outcome
    culprits: frozenset[str] | None = None


class Results:
    """Those under another `key` are stale. With `keep_passes`, their passes count all the same."""

    def __init__(self, file: Path, key: str, keep_passes: bool = False) -> None:
        self._file, self._key = file, key
        self.outcomes: dict[Run, Outcome] = {}
        self.findings: list[Finding] = []
        self.kept: set[Run] = set()
        self.ignored = 0
        for text in file.read_bytes().split(b"\n") if file.exists() else ():
            with suppress(msgspec.DecodeError):  # It is empty, or its writer was killed.
                line = msgspec.json.decode(text, type=_Line)
                passed = line.outcome.status is Status.PASSED and line.run <= FEATURES.keys()
                if line.key == key:
                    self._take(line)
                elif keep_passes and passed:
                    self.kept.add(line.run)
                else:
                    self.ignored += 1

    def add(self, run: Run, outcome: Outcome) -> None:
        self._append(_Line(self._key, run, outcome))

    def add_finding(self, finding: Finding) -> None:
        self._append(_Line(self._key, finding.run, finding.outcome, finding.culprits))

    def passing(self) -> set[Pair]:
        runs = [
            run - outcome.idle
            for run, outcome in self.outcomes.items()
            if outcome.status is Status.PASSED
            # Such a run's other pairs count, unless it would seem less noisy than it was.
            or (outcome.status is Status.IDLE and not any(FEATURES[n].noisy for n in outcome.idle))
        ]
        return {pair for run in (*runs, *self.kept) for pair in pairs_of(run)}

    def unexplained(self) -> list[Run]:
        """The runs whose obstacle has yet to be narrowed down."""
        return [
            run
            for run, outcome in self.outcomes.items()
            if outcome.status in OBSTACLES
            and not any(
                each.culprits <= run and each.outcome.status is outcome.status
                for each in self.findings
            )
        ]

    def _append(self, line: _Line) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(line, order="deterministic"))
        self._take(line)

    def _take(self, line: _Line) -> None:
        if line.culprits is None:
            self.outcomes[line.run] = line.outcome
        else:
            self.findings.append(Finding(line.culprits, line.run, line.outcome))
