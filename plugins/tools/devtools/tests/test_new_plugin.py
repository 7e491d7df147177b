"""What `cairn new-plugin` writes, and what it refuses. The long tests run the packages."""

import configparser
import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from vllm_cairn._cli import main

HOOKS = {
    "model": ["cairn_models"],
    "drafter": ["cairn_drafters"],
    "attention": ["cairn_attention", "cairn_configure"],
    "quant": ["cairn_quantizations"],
}


@pytest.fixture(params=HOOKS)
def written(request, tmp_path):
    folder = tmp_path / "new" / "vllm-cairn-red-rock"
    assert main(["new-plugin", str(folder), "--kind", request.param]) == 0
    return request.param, folder


def test_it_is_a_whole_package_for_this_core_alone(written):
    _, folder = written
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["name"] == "vllm-cairn-red-rock"
    assert project["entry-points"] == {"vllm_cairn": {"red_rock": "vllm_cairn_red_rock"}}
    core = Requirement(project["dependencies"][0])
    assert core.name == "vllm-cairn"
    assert version("vllm-cairn") in core.specifier
    assert "99" not in core.specifier
    assert (folder / project["readme"]).read_text().startswith("# vllm-cairn-red-rock\n")
    assert list(folder.glob("tests/test_*.py"))
    for source in folder.rglob("*.py"):
        compile(source.read_text(), source, "exec")


def test_its_entry_module_has_its_hooks_and_is_light(written):
    kind, folder = written
    script = (
        "import json, sys, vllm_cairn_red_rock as plugin;"
        "hooks = [name for name in dir(plugin) if name.startswith('cairn_')];"
        "print(json.dumps([hooks, sorted({'torch', 'vllm'} & set(sys.modules))]))"
    )
    variables = os.environ | {"PYTHONPATH": str(folder / "src")}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables)
    assert json.loads(output) == [HOOKS[kind], []]


def test_its_tox_file_asks_an_index_for_third_party_packages_only(written):
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(written[1] / "tox.ini")
    assert tox["tox"].getboolean("no_package")  # Or tox would resolve the plugin's requirements.
    wanted = [Requirement(line).name for s in tox.values() for line in s.get("deps", "").split()]
    assert "vllm" in wanted
    assert not [name for name in wanted if "cairn" in name]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((bad, "cannot be a plugin's name") for bad in ("", "3d", "Rock", "a b", "a--b", "é")),
        ("a" * 25, "cannot be a plugin's name"),
        ("testkit", "taken by vllm-cairn-testkit"),
        ("paged", "taken by vllm-cairn-paged"),
        ("forbid", "taken by vllm-cairn-forbid"),
        ("llama", "taken by a model of transformers"),
    ],
)
def test_a_bad_name_is_refused(tmp_path, capsys, install_plugin, name, cause):
    install_plugin("forbid", "")
    assert main(["new-plugin", str(tmp_path / "new"), "--kind", "model", "--name", name]) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert "--name" in message
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("place", "cause"),
    [(".", "not an empty folder"), ("notes", "not an empty folder"), ("notes/x", "be written")],
)
def test_nothing_is_written_over(tmp_path, capsys, place, cause):
    (tmp_path / "notes").write_text("mine")
    assert main(["new-plugin", str(tmp_path / place), "--kind", "quant", "--name", "rock"]) == 1
    assert cause in capsys.readouterr().err
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
