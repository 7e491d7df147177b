"""Plugins that are not Cairn's own, each installed from a copy outside the checkout.

Those in `tests/released_plugins` are what `cairn new-plugin` wrote at the release. They stand for
users' plugins, so they are never edited.
"""

import ast
import hashlib
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RELEASED = sorted(file.parent for file in ROOT.glob("tests/released_plugins/*/pyproject.toml"))
EXAMPLES = sorted(file.parent for file in ROOT.glob("examples/*/pyproject.toml"))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "source",
    RELEASED + [pytest.param(each, marks=pytest.mark.slow) for each in EXAMPLES],
    ids=lambda folder: folder.name,
)
def test_it_passes_its_own_tests(tmp_path, source):
    copy, site = shutil.copytree(source, tmp_path / "copy"), tmp_path / "site"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--python", sys.executable
    run("uv", "pip", "install", *options, "--target", site, copy, cwd=tmp_path)
    variables = os.environ | {"PYTHONPATH": str(site)}
    output = run(sys.executable, "-m", "pytest", "tests", cwd=copy, env=variables)
    assert " passed" in output
    assert "skipped" not in output


def test_the_released_plugins_are_as_they_were_written():
    files = sorted(
        f for each in RELEASED for f in each.rglob("*.*") if f.suffix in (".py", ".toml")
    )
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    assert (len(RELEASED), digest[:16]) == (4, "3578b385b05c8ef3")


@pytest.mark.parametrize("source", EXAMPLES, ids=lambda folder: folder.name)
def test_an_example_uses_only_public_names(source):
    nodes = (n for file in source.rglob("*.py") for n in ast.walk(ast.parse(file.read_text())))
    imports = [n for n in nodes if (getattr(n, "module", None) or "").startswith("vllm_cairn")]
    assert imports
    for each in imports:
        public = importlib.import_module(each.module).__all__
        assert "._" not in each.module
        assert {alias.name for alias in each.names} <= set(public), each.module
