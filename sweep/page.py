"""docs/models.md."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from sweep.outcomes import TOLERANCE, Outcome, Outcomes, Status

_TITLES = {
    "text": "Text",
    "image": "Images",
    "text of image": "Text alone, of models that take images or sound",
    "pooling": "Pooling",
}
_HEAD = Path(__file__).with_name("head.md").read_text("utf-8")


def of(outcomes: Outcomes) -> str:
    counts = Counter((each.kind, each.status) for each in outcomes.values())
    rows = (_row(title, *(counts[kind, s] for s in Status)) for kind, title in _TITLES.items())
    versions = {name: version(name) for name in ("vllm", "transformers")}
    head = _HEAD.format(counts="\n".join(rows), tolerance=TOLERANCE, **versions)
    return "\n".join([head, *(line for kind in _TITLES for line in _table(outcomes, kind))])


def _table(outcomes: Outcomes, kind: str) -> Iterator[str]:
    yield f"## {_TITLES[kind]}\n"
    yield _row("Family", "Architecture", "Result", "Plugins", "Ascend kernels")
    yield "|---|---|---|---|---|"
    own = ((each.family, name, each) for name, each in outcomes.items() if each.kind == kind)
    for family, name, each in sorted(own):
        yield _row(family, name, _result(each), ", ".join(each.plugins), each.ascend)
    yield ""


def _result(outcome: Outcome) -> str:
    message = outcome.message
    if message.startswith("No tiny"):  # A library's own words follow, and its advice.
        message = textwrap.shorten(message.split(". ")[0], 160, placeholder=" ...")
    return f"{outcome.status.capitalize()}. {message}".strip()


def _row(*cells: object) -> str:
    plain = (str(cell).replace("|", r"\|").replace("<", "&lt;") for cell in cells)
    return f"| {' | '.join(plain)} |"
