"""What the results say of each pair, and of the whole."""

from collections import Counter
from collections.abc import Collection

import attrs

from matrix.outcomes import OBSTACLES, REFUSALS, Finding, Status
from matrix.results import Results
from matrix.runs import Pair, completions

REQUIRED_SHARE = 0.95

PASSES, FAILS, UNKNOWN = "passes", "fails", "unknown"
BY_VLLM, BY_CAIRN = "refused by vLLM", "refused by Cairn"

_WORDS = {
    Status.VLLM_REFUSED: BY_VLLM,
    Status.CAIRN_REFUSED: BY_CAIRN,
    Status.IDLE: UNKNOWN,
    Status.FAILED: FAILS,
}


@attrs.frozen
class Verdict:
    word: str
    finding: Finding | None = None


@attrs.frozen
class Report:
    verdicts: dict[Pair, Verdict]
    findings: list[Finding]
    unexplained: int
    """Runs that met an obstacle which has not been narrowed down."""

    kept: int
    """Passing runs of other sources that count."""

    @classmethod
    def of(cls, pairs: Collection[Pair], results: Results) -> "Report":
        passing = results.passing()
        verdicts = {pair: _verdict(pair, pair in passing, results.findings) for pair in pairs}
        return cls(verdicts, results.findings, len(results.unexplained()), len(results.kept))

    @property
    def counts(self) -> Counter[str]:
        return Counter(verdict.word for verdict in self.verdicts.values())

    @property
    def allowed(self) -> int:
        """The pairs that vLLM's configuration has not refused."""
        return len(self.verdicts) - self.counts[BY_VLLM]

    @property
    def share(self) -> float:
        return self.counts[PASSES] / max(1, self.allowed)

    @property
    def faults(self) -> list[Finding]:
        """Also those of three or more features, whose pairs may each pass in other runs."""
        return [each for each in self.findings if each.outcome.status is Status.FAILED]

    @property
    def is_settled(self) -> bool:
        return not (self.counts[UNKNOWN] or self.faults or self.unexplained)


def _verdict(pair: Pair, passed: bool, findings: list[Finding]) -> Verdict:
    # A pair is blocked only if every way to run it is.
    ways = [[each for each in findings if each.culprits <= run] for run in completions(pair)]
    if all(ways):
        worst = max(map(_decisive, ways), key=lambda each: OBSTACLES.index(each.outcome.status))
        if not passed or worst.outcome.status is Status.FAILED:
            return Verdict(_WORDS[worst.outcome.status], worst)
    return Verdict(PASSES if passed else UNKNOWN)


def _decisive(findings: list[Finding]) -> Finding:
    """Of those that apply to one run. If it is refused, it never gets to the others."""
    return min(findings, key=lambda each: (each.outcome.status not in REFUSALS, len(each.culprits)))
