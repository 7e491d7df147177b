"""The support table, in Markdown."""

import re
from collections.abc import Iterable, Sequence

from matrix.families import BY_NAME
from matrix.features import FEATURES
from matrix.outcomes import REFUSALS, Finding
from matrix.runs import ordered, spelled
from matrix.verdicts import BY_CAIRN, BY_VLLM, FAILS, PASSES, UNKNOWN, Report

_CELLS = {
    PASSES: "✓",
    BY_VLLM: "[V](#refused)",
    BY_CAIRN: "[C](#refused)",
    FAILS: "**fails**",
    UNKNOWN: "?",
}

_LEGEND = """\
✓ passes. V is refused by vLLM's configuration, and C by Cairn. ? is unknown. A cell is empty for
alternatives, and where a family lacks the experts, MTP layer or vision tower that a feature needs.
""".strip()

_METHOD = """\
## What a pass means

Both features were on in one engine, its counters or answers showed that each was active, and it
gave the tokens of the plain engine, with the same log-probabilities up to rounding. The plain
engine has one CPU rank, no graphs and synchronous scheduling, and the same weights, adapter, images
and grammars.

- The checkpoints are tiny and seeded, and run in fp32. Each parallel size is 2.
- The emulator is not an Ascend card. In fp32, many of its operations take their portable path.
- For preemption, the scheduler is told now and then that the cache is full.
- W8A8 is quantized while loading. The other formats are checkpoints: ModelSlim's W4A8, FP8 by
  block, and compressed-tensors' MXFP4 and W4A16. AWQ and GPTQ become the latter as they load.
- Each row of each rank's quantized matrices, as the kernels apply it, is the plain engine's within
  3%.
- Rounding to int8 magnifies small differences. So with W8A8, W4A8, FP8 or the int8 cache, the
  median difference is limited, to 0.01, and the run counts for no pair without that feature.
- Under TP, each rank rounds its own part of an input, so that limit is 1 for those weights. Such
  a run counts for their pairs with TP and SP alone.

## Measuring

`./run python -m matrix` writes this page. It goes on from the results in `.matrix/`, unless the
sources have changed since. It exits with status 1 if a pair is unknown, if any run fails, or if
fewer than 95% pass.

| Option | Does |
|---|---|
| `--minutes N` | Stops after that time. |
| `--only FEATURE` | Runs for the pairs of one feature. |
| `--keep-passes` | Counts the passes from before the sources changed. This page then says so. |
| `--plan` | Lists the runs that are left. |
| `--run A,B,...` | Makes one run, and names its log. |
| `--sample N` | Makes N runs of the plan, which vary with the sources. CI makes one. |"""


def refused_in(text: str) -> list[frozenset[str]]:
    """The sets of features that such a page lists as refused, or as not proved."""
    names = {feature.title: name for name, feature in FEATURES.items()}
    rows = re.findall(r"^\| (.*?) \| (?:refused by |not proved)", text, re.MULTILINE)
    return [frozenset(names[title] for title in row.split(" + ")) for row in rows]


def summary(report: Report) -> str:
    counts = report.counts
    text = (
        f"{counts[PASSES]} of the {report.allowed} pairs that vLLM allows pass: "
        f"{report.share:.1%}. Refused by Cairn: {counts[BY_CAIRN]}. Failing: {counts[FAILS]}. "
        f"Unknown: {counts[UNKNOWN]}. Refused by vLLM, and not counted: {counts[BY_VLLM]}."
    )
    if report.faults:
        text += f" Combinations that fail: {len(report.faults)}."
    if report.unexplained:
        text += f" Runs whose obstacle is not narrowed down: {report.unexplained}."
    if report.kept:
        text += f" Passing runs that were made with earlier sources: {report.kept}."
    return text


def page(report: Report, versions: str) -> str:
    drafters = [name for name, feature in FEATURES.items() if feature.kind == "drafter"]
    others = [name for name in FEATURES if name not in BY_NAME and name not in drafters]
    parts = [
        "# Features in pairs",
        f"Which features work together, as measured in engine runs with {versions}.",
        summary(report),
        _LEGEND,
        "## Model families",
        _grid(report, [*drafters, *others], list(BY_NAME)),
        "## Drafters",
        _grid(report, others, drafters),
        "## The other features",
        _grid(report, others, others),
        *_refusals(report),
        *_faults(report),
        _METHOD,
    ]
    return "\n\n".join(parts) + "\n"


def _grid(report: Report, rows: Sequence[str], columns: Sequence[str]) -> str:
    def cell(row: str, column: str) -> str:
        verdict = report.verdicts.get(frozenset((row, column)))
        return _CELLS[verdict.word] if verdict else ""

    return _table(
        ["", *(FEATURES[name].title for name in columns)],
        ([FEATURES[row].title, *(cell(row, column) for column in columns)] for row in rows),
    )


def _refusals(report: Report) -> list[str]:
    refused = {
        pair: verdict.finding
        for pair, verdict in report.verdicts.items()
        if verdict.finding and verdict.word in (BY_VLLM, BY_CAIRN)
    }
    larger = {
        each.culprits: each
        for each in report.findings
        if each.outcome.status in REFUSALS and not any(pair <= each.culprits for pair in refused)
    }
    parts = []
    for heading, found in ("## Refused", refused), ("## Refused only in combination", larger):
        if found:
            rows = (_because(names, found[names]) for names in sorted(found, key=spelled))
            parts += [heading, _table(["Features", "Verdict"], rows)]
    return parts


def _faults(report: Report) -> list[str]:
    rows = [
        [*_because(each.culprits, each), f"`--run {spelled(each.run)}`"]
        for each in report.findings
        if each.outcome.status not in REFUSALS
    ]
    header = ["Features", "Verdict", "To repeat it"]
    return ["## Failing or not proved", _table(header, rows)] if rows else []


def _because(names: frozenset[str], finding: Finding) -> list[str]:
    titles = " + ".join(FEATURES[name].title for name in ordered(names))
    message = " ".join(finding.outcome.message.split()).replace("|", r"\|")
    return [titles, f"{finding.outcome.status.value}, because: {message}"]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
