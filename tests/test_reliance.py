"""Core and every plugin fit the installed vLLM, and the docs say how much they rely on."""

import re
from pathlib import Path

import pytest

from vllm_cairn._cli import main

DOCS = Path(__file__).parents[1] / "docs"
REMEDY = "Run ./run python tools/count_reliance.py."


def stated(what):
    return int(re.search(rf"(\d+) {what}", (DOCS / "installing.md").read_text())[1])


def test_nothing_has_moved_and_the_docs_count_the_names(capsys):
    status, output = main(["doctor", "--upstream"]), capsys.readouterr().out
    assert status == 0, output
    names = int(re.search(r"(\d+) names", output)[1])
    # The count differs a little between vLLM's versions, and moves with many a commit.
    assert stated("names of vLLM") == pytest.approx(names, rel=0.05), REMEDY


def test_the_docs_count_the_overrides():
    section = (DOCS / "architecture.md").read_text().split("## What the adapter works around")[1]
    rows = section.split("|---|---|\n")[1].split("\n\n")[0].splitlines()
    assert stated("overrides") == len(rows), REMEDY
