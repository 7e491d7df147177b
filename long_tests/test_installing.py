"""The commands of docs/installing.md, run outside the checkout, and the main job after each."""

import re
import shlex
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from unittest import mock

import pytest
from openai import OpenAI
from packaging.utils import parse_sdist_filename, parse_wheel_filename

from vllm_cairn_testkit.servers import server

PLUGINS = (
    *("check", "checkpoints", "cpu", "devtools", "fp8", "graphs", "int8_cache", "lookup", "moe"),
    *("mxfp4", "paged", "quant_layers", "thinking", "variants", "verify", "w4a8", "w8a8", "wna16"),
    "metrics",
)
CPU_SET = {"cairn", "vllm-cairn", *(f"vllm-cairn-{name}".replace("_", "-") for name in PLUGINS)}


@pytest.fixture
def environment(new_environment, monkeypatch):
    made = new_environment()
    monkeypatch.chdir(made.folder)
    for variable in "PYTHONPATH", "CAIRN_PLUGINS":
        monkeypatch.delenv(variable, raising=False)
    return made


def install(environment, commands, **variables):
    asked = environment.shell(commands, **variables)
    assert not any("cairn" in name for name in asked), asked
    assert environment.cairn_packages() == CPU_SET
    return asked


def check_main_job(environment, documented):
    program, verb, model = shlex.split(documented["Serving"])
    assert (program, verb) == ("vllm", "serve")
    with mock.patch.object(sys, "executable", str(environment.python)), server(model) as serving:
        serving.wait_until_ready()
        client = OpenAI(base_url=f"{serving.url}/v1", api_key="none")
        question = {"role": "user", "content": "What is the capital of France?"}
        reply = client.chat.completions.create(
            model=model, messages=[question], max_tokens=12, temperature=0
        )
        assert "Paris" in reply.choices[0].message.content
        in_use = re.search("; plugins: (.*)", serving.output())[1]
        names = {each.split()[0] for each in in_use.split(", ")}
        assert {"cpu", "graphs", "metrics", "paged"} <= names <= set(PLUGINS)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_index_notices_a_command_that_asks_it_for_cairn(environment, installer):
    command = {"pip": "pip install", "uv": "uv pip install"}[installer]
    assert "vllm-cairn" in environment.shell(f"! {command} vllm-cairn")


def test_every_package_has_a_wheel_and_a_source_release(repository, releases):
    files = [
        "pyproject.toml",
        *(f"{each}/pyproject.toml" for each in ("core", "installer", "testkit")),
    ]
    files += repository.glob("plugins/*/*/pyproject.toml")
    names = {tomllib.loads((repository / file).read_text())["project"]["name"] for file in files}
    assert {parse_wheel_filename(file.name)[0] for file in releases.glob("*.whl")} == names
    assert {parse_sdist_filename(file.name)[0] for file in releases.glob("*.tar.gz")} == names
    for file in releases.glob("*.whl"):
        with zipfile.ZipFile(file) as wheel:
            assert any(name.endswith("/LICENSE") for name in wheel.namelist()), file.name
    with tarfile.open(*releases.glob("vllm_cairn_cpu-*.tar.gz")) as source:
        assert any(name.endswith(".cpp") for name in source.getnames())


@pytest.mark.parametrize("torch_build", ["CUDA", "CPU"])
def test_wheels_with_pip(environment, documented, releases, torch_build):
    (environment.folder / "dist").symlink_to(releases)
    install(environment, documented["From wheels, with pip"])
    if torch_build == "CPU":
        # As in tox's `wheel` environment. pip's own settings must lead to this build.
        environment.unlink("torch", "torchaudio", "torchcodec", "torchvision")
        (environment.site / "torchcodec").mkdir()
        pip = [environment.python, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "torch==2.13.0+cpu"], check=True)
        environment.shell("python -c 'import torch; assert torch.version.cuda is None'")
    check_main_job(environment, documented)


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_a_git_url(environment, documented, repository, installer):
    commands = documented[f"From git, with {installer}"]
    asked = install(environment, commands, REPOSITORY=f"file://localhost{repository}")
    assert "hatchling" in asked  # So this index is the one in use.
    check_main_job(environment, documented)


@pytest.mark.parametrize("installer", ["uv pip", "pip"])
def test_a_clone(environment, repository, installer):
    install(environment, f"cd {repository} && {installer} install '.[cpu]'")
