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
✓ means that the pair passes, V that vLLM refuses it, C that Cairn refuses it, and ? that it is
unknown. A cell is empty if the two features are alternatives, or if the model lacks the experts,
MTP layer or vision encoder that the feature needs.
[Parallelism](parallelism.md) explains TP, PP, SP, DP, EP, PCP and DCP. In the messages below, a
cache is "shared out" by DCP, and ranks "split a prompt" under PCP.
""".strip()

_METHOD = """\
## What a pass means

A pair passes if one engine ran with both features, its counters or output showed that both were
active, and it gave the same tokens as a baseline, with the same log-probabilities up to rounding.
The baseline has one CPU rank, no graphs and synchronous scheduling, and the same weights, adapter,
images and grammars.

- The checkpoints are tiny and random, and run in fp32. Each parallel size is 2.
- The emulator is not an Ascend card. In fp32, many of its operations use the portable path.
- To force preemption, the scheduler is occasionally told that the KV cache is full.
- A drafter counts as active only if some of its drafts are accepted and some are rejected. A tiny
  draft model may have none accepted by a quantized target. If the tokens match all the same, the
  run is listed as not proved.
- W8A8 is quantized while loading. The other formats are checkpoints: ModelSlim's W4A8, FP8 by
  block, and compressed-tensors' MXFP4 and W4A16. AWQ and GPTQ are converted to W4A16 on loading.
- Every row of every rank's quantized matrices, as the kernels apply it, must be within 3% of the
  baseline's.
- Quantizing to int8 magnifies small differences. With W8A8, W4A8, FP8 or the int8 cache, only the
  median difference is limited, to 0.01, and the run counts only for pairs with that feature.
- Under TP, each rank quantizes its own part of the activations, so that limit is 1 for those weight
  formats. Such a run counts only for the format's pairs with TP and SP.

## Measuring

`./run python -m matrix` generates this page. It resumes from the results in `.matrix/`, unless the
code has changed since. It exits with status 1 if a pair is unknown, if any run fails, or if
fewer than 95% pass.

| Option | Effect |
|---|---|
| `--minutes N` | Stops after that time. |
| `--only FEATURE` | Tests only the pairs with that feature. |
| `--keep-passes` | Keeps the passes from before the code changed. This page then says so. |
| `--plan` | Lists the runs that are left. |
| `--run A,B,...` | Runs one combination, and prints where its log is. |
| `--sample N` | Does N of the planned runs, chosen by the state of the code. CI does one. |"""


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
