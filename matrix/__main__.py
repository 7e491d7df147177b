"""The command line."""

import argparse
import functools
import random
import signal
import sys
from contextlib import closing
from pathlib import Path

from matrix import keys, table
from matrix.bench import Bench
from matrix.campaign import complete, remaining_runs, workload
from matrix.features import FEATURES
from matrix.outcomes import Status
from matrix.planner import plan
from matrix.results import Results
from matrix.runs import MOST_RANKS, Run, all_pairs, completions, seconds, spelled
from matrix.verdicts import REQUIRED_SHARE, Report

_FOLDER = keys.ROOT / ".matrix"
_PAGE = keys.ROOT / "docs/features.md"

_say = functools.partial(print, flush=True)


def main() -> int:
    options = _parser().parse_args()
    for number in signal.SIGALRM, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    with closing(Bench(_FOLDER, options.limit)) as bench:
        runs = [*options.run, *_sample(options.sample)]
        return _run_each(runs, bench) if runs else _measure(options, bench)


def _sample(count: int) -> list[Run]:
    """Runs of the whole plan whose pairs the page lists as passing. Other sources give others."""
    if not count:
        return []
    runs = plan(all_pairs(), table.refused_in(_PAGE.read_text()))
    return random.Random(keys.of_results()).sample(runs, count)


def _run_each(runs: list[Run], bench: Bench) -> int:
    passed = True
    for run in runs:
        outcome = bench.attempt(run)
        _say(f"{spelled(run)}: {outcome.status.value}. {outcome.message}".rstrip())
        _say(f"  Its log: {bench.log_of(run)}")
        passed &= outcome.status is Status.PASSED
    return 0 if passed else 1


def _measure(options: argparse.Namespace, bench: Bench) -> int:
    results = Results(_FOLDER / "results.jsonl", keys.of_results(), options.keep_passes)
    if results.ignored:
        _say(f"Ignoring {results.ignored} results of other sources or versions.")
    pairs = [pair for pair in all_pairs() if not options.only or options.only in pair]
    if options.plan:
        runs = remaining_runs(pairs, results)
        _say(*(f"{seconds(run):4.0f} s  {spelled(run)}" for run in runs), workload(runs), sep="\n")
        return 0

    try:
        signal.setitimer(signal.ITIMER_REAL, 60 * options.minutes)
        complete(pairs, results, bench.attempt, _say)
    except KeyboardInterrupt:
        _say("Stopped. The same command goes on from here.")
    signal.setitimer(signal.ITIMER_REAL, 0)

    options.table.write_text(table.page(Report.of(all_pairs(), results), keys.versions()))
    report = Report.of(pairs, results)
    _say(table.summary(report), f"Wrote {options.table}.", sep="\n")
    return 0 if report.is_settled and (options.only or report.share >= REQUIRED_SHARE) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m matrix",
        description="Run engines until every pair of features has met, and write the table.",
        epilog=f"Features: {', '.join(FEATURES)}.",
    )
    add = parser.add_argument
    add("--minutes", type=_positive, default=0.0, metavar="N", help="stop after this time")
    add("--only", choices=FEATURES, metavar="FEATURE", help="run for the pairs of this feature")
    add("--keep-passes", action="store_true", help="count passes from before the sources changed")
    add("--plan", action="store_true", help="list the runs that are left, and make none")
    add("--run", type=_run, nargs="+", default=[], metavar="A,B", help="make these runs only")
    add("--sample", type=int, default=0, metavar="N", help="make N runs, chosen by the sources")
    add("--limit", type=_positive, default=300.0, metavar="SECONDS", help="for each engine (300)")
    add("--table", type=Path, default=_PAGE, help="the page to write")
    return parser


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < 1e6:
        raise argparse.ArgumentTypeError("it must be above 0, and below a million")
    return number


def _run(text: str) -> Run:
    wanted = frozenset(text.split(","))
    if unknown := sorted(wanted - FEATURES.keys()):
        raise argparse.ArgumentTypeError(f"'{unknown[0]}' is none of {', '.join(FEATURES)}")
    if not (runs := completions(wanted)):
        raise argparse.ArgumentTypeError(
            f"{text} has alternatives, needs a part that the family lacks, "
            f"or takes more than {MOST_RANKS} ranks"
        )
    return runs[0]


if __name__ == "__main__":
    sys.exit(main())
