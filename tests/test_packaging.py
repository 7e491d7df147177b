"""The plugin sets, and the jobs that the workflow derives from tox."""

import configparser
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement

from vllm_cairn import StartupError
from vllm_cairn._compose import discovery

ROOT = Path(__file__).parents[1]
FOLDERS = [file.parent for file in ROOT.glob("plugins/*/*/pyproject.toml")]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def plugin_sets():
    core = ProjectMetadata(str(ROOT), PluginManager()).core
    usual = [Requirement(line) for line in core.dependencies]
    extras = core.optional_dependencies.items()
    return {"": usual} | {name: [*usual, *map(Requirement, lines)] for name, lines in extras}


def test_every_plugin_is_in_a_set_and_every_set_in_the_docs():
    sets = plugin_sets()
    assert {each.name for each in sets["all"] + sets["testing"]} == {
        project(folder)["name"] for folder in [*FOLDERS, ROOT / "core", ROOT / "testkit"]
    }
    assert not any(each.url for each in sets["all"])  # A release must not point into the checkout.
    page = (ROOT / "docs/installing.md").read_text()
    assert [name for name in sets if name and f"| `{name}` |" not in page] == []


def test_any_plugin_can_be_left_out_but_the_one_that_a_device_needs():
    plugins = discovery.installed()
    assert len(plugins) >= len(FOLDERS)
    for name in plugins.keys() - {"check"}:
        assert plugins[name] in discovery.select(plugins, f"-{name}").left_out
    with pytest.raises(StartupError, match="or add -ascend"):
        discovery.select(plugins, "-check")
    assert plugins["cpu"] in discovery.select(plugins, "-check,-ascend").plugins


def test_pip_is_told_where_everything_that_a_set_needs_is(monkeypatch):
    monkeypatch.setenv("PIP_BUILD_TRACKER", "set by pip")
    for requirements in plugin_sets().values():
        names = {each.name for each in requirements}
        for each in requirements:
            source = project(ROOT / each.url.removeprefix(f"{ROOT.as_uri()}/"))
            needs = {Requirement(line).name for line in source["dependencies"]}
            assert source["name"] == each.name
            assert {name for name in needs if "cairn" in name} <= names


@pytest.mark.parametrize("factor", ["vllm035", "vllm036"])
def test_every_plugin_has_a_job_on_each_vllm(factor):
    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)

    names = [name for name in json.loads(python("tools/ci_jobs.py")) if name.endswith(factor)]
    jobs = configparser.ConfigParser(interpolation=None)
    keys = ["-k", "commands", "commands_pre"]
    jobs.read_string(python("-m", "tox", "config", "--colored=no", "-e", ",".join(names), *keys))
    commands = [jobs[name]["commands"] for name in jobs.sections()]
    tested = [f"{folder.relative_to(ROOT)}/tests" for folder in FOLDERS]
    assert [tests for tests in tested if not any(tests in each for each in commands)] == []
    older = {"vllm==0.35.0" in jobs[name]["commands_pre"] for name in jobs.sections()}
    assert older == {factor == "vllm035"}
