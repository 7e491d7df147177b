"""Plan, run, narrow and plan again, until nothing is left to learn."""

import time
from collections.abc import Callable, Collection

from matrix.narrowing import Attempt, narrow
from matrix.outcomes import OBSTACLES, Outcome, Status
from matrix.planner import plan
from matrix.results import Results
from matrix.runs import Pair, Run, seconds, spelled


def remaining_runs(pairs: Collection[Pair], results: Results) -> list[Run]:
    return plan(set(pairs) - results.passing(), [each.culprits for each in results.findings])


def complete(
    pairs: Collection[Pair], results: Results, attempt: Attempt, say: Callable[[str], None]
) -> None:
    """It may be interrupted anywhere. The next call repeats no attempt that has ended."""

    def recorded(run: Run, early: bool = False) -> Outcome:
        known = results.outcomes.get(run)
        if known and (early or known.status is not Status.CONFIGURED):
            return known
        started = time.monotonic()
        results.add(run, outcome := attempt(run, early))
        took = time.monotonic() - started
        say(f"  {took:4.0f} s  {spelled(run)}: {outcome.status.value}. {outcome.message}".rstrip())
        return outcome

    while True:
        while unexplained := results.unexplained():
            say(f"Narrowing {spelled(run := unexplained[0])}")
            results.add_finding(finding := narrow(run, results.outcomes[run], recorded))
            say(f"Responsible: {spelled(finding.culprits)}")
        if not (runs := remaining_runs(pairs, results)):
            return
        for done, run in enumerate(runs):
            passing = len(results.passing().intersection(pairs))
            say(f"{passing} of {len(pairs)} pairs pass. Left: {workload(runs[done:])}.")
            if recorded(run).status in OBSTACLES:
                break


def workload(runs: Collection[Run]) -> str:
    return f"{len(runs)} runs, about {sum(map(seconds, runs)) / 60:.0f} min"
