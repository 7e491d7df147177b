"""`cairn-install` and the Containerfiles' steps with real packages, in empty environments.

The pinned torch's CPU build is on PyTorch's index, which is not asked. An older one stands for it.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from string import Template
from unittest import mock

import httpx
import pytest
import yaml

from vllm_cairn_testkit.servers import server

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLDER = "2.13.0"
FOR_A_GPU = re.compile(
    "cuda|nvidia|nvtx|pynv|triton|flashinfer|tilelang|tokenspeed|humming|quack|fastsafe|instantt"
)
CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(autouse=True)
def _outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in "PYTHONPATH", "VIRTUAL_ENV", "CAIRN_PLUGINS", "CAIRN_TORCH_WHEELS":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")  # It takes longer than the one start saves.
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def older_torch(tmp_path_factory):
    """Variables under which it installs, though vLLM asks for another."""
    folder, torch = tmp_path_factory.mktemp("torch"), f"torch=={OLDER}+cpu"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*download, torch], check=True)
    (folder / "overrides.txt").write_text(torch)
    return {"CAIRN_TORCH_WHEELS": str(folder), "UV_OVERRIDE": str(folder / "overrides.txt")}


def install(documented, source, options, cwd=None, **variables):
    (command,) = (line for line in documented["One command"].splitlines() if source in line)
    folder = Path("server").resolve()
    variables = os.environ | variables | {"FOLDER": str(folder)}
    subprocess.run(["bash", "-ec", f"{command} {options}"], cwd=cwd, env=variables, check=True)
    return folder


def packages(folder):
    found = distributions(path=[*map(str, folder.glob("lib/python*/site-packages"))])
    return {each.name.lower().replace("_", "-"): each for each in found}


def for_a_gpu(folder):
    return set(filter(FOR_A_GPU.match, packages(folder)))


def problems(*doctor, variables=None):
    done = subprocess.run(doctor, env=variables, capture_output=True, text=True)
    found = re.findall(r"(?m)^- (.+?): ", done.stdout)
    assert (done.returncode, "Python" in done.stdout) == (bool(found), True), done
    return found


@contextmanager
def chatting(folder, *arguments, environment=None):
    python = mock.patch.object(sys, "executable", str(folder / "bin/python"))
    with python, server(*arguments, environment=environment) as serving:
        serving.wait_until_ready()
        body = CHAT | {"max_tokens": 12, "temperature": 0}
        reply = httpx.post(f"{serving.url}/v1/chat/completions", json=body, timeout=60).json()
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert "Traceback" not in serving.output()
        yield serving


def test_wheels_with_the_default_torch(documented, releases):
    Path("dist").symlink_to(releases)
    folder = install(documented, "dist/", "--default-torch")
    assert problems(folder / "bin/cairn", "doctor") == []

    check = subprocess.run([folder / "bin/pip", "check"], capture_output=True, text=True).stdout
    unmet = re.findall(r"requires (\S+), which is not installed", check)
    assert len(unmet) == len(check.splitlines()) > 0, check
    assert [name for name in unmet if not FOR_A_GPU.match(name)] == []
    assert all(re.match("cuda|nvidia", name) for name in for_a_gpu(folder))  # torch links to these.
    assert "nvidia-cutlass-dsl" in unmet
    with chatting(folder, MODEL):
        pass


def test_a_git_url_with_the_cpu_build(documented, repository, older_torch):
    variables = older_torch | {"REPOSITORY": f"file://localhost{repository}"}
    folder = install(documented, "git+", f"--with torch=={OLDER}", **variables)
    assert for_a_gpu(folder) == set()
    assert problems(folder / "bin/cairn", "doctor") == ["torch"]  # Its version.
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=repository, text=True)
    ours = [package for name, package in packages(folder).items() if "cairn" in name]
    origins = {json.loads(p.read_text("direct_url.json"))["vcs_info"]["commit_id"] for p in ours}
    assert origins == {commit.strip()}
    with chatting(folder, MODEL):
        pass


def test_a_clone_is_not_needed_afterwards(documented, repository):
    clone = shutil.copytree(repository, Path("clone").resolve(), symlinks=True)
    folder = install(documented, "./installer", "--default-torch", cwd=clone)
    shutil.rmtree(clone)
    assert problems(folder / "bin/cairn", "doctor") == []


class Image:
    """Follows a Containerfile on this machine, with a folder for each stage's own files."""

    def __init__(self, file, context, **arguments):
        self.root, self._context, self._arguments = Path("image").resolve(), context, arguments
        self.environment, self.entry_point, self._known = {}, [], {}
        Path("tools").mkdir()
        Path("tools/apt-get").write_text(f'#!/bin/sh\necho "$@" >>{Path.cwd()}/apt-get.log\n')
        Path("tools/apt-get").chmod(0o755)
        Path("tools/python3").symlink_to(Path(sys.executable).resolve())
        self._host = os.environ | {"PATH": f"{Path.cwd()}/tools:{os.defpath}"}
        for line in (context / "deploy" / file).read_text().splitlines():
            if line and not line.startswith("#"):
                self._follow(*line.split(" ", 1))
        shutil.rmtree("build")  # The image must not need it.

    def _follow(self, instruction, rest):
        rest = re.sub(r'(?<=[ "])(?=/(src|opt|cache)\b)', str(self.root), f" {rest}").strip()
        variables = self._host | self._known | self.environment
        match instruction:
            case "FROM":
                if self.root.exists():
                    self.root.rename("build")
                self.root.mkdir()
                self._known = {}
            case "ARG":
                name, given, default = shlex.split(rest)[0].partition("=")
                if given or name in self._arguments:
                    self._known[name] = self._arguments.get(name, default)
            case "ENV":
                words = shlex.split(Template(rest).substitute(variables))
                self.environment |= dict(word.split("=", 1) for word in words)
            case "COPY":
                self._copy(*rest.split())
            case "RUN":
                subprocess.run(["sh", "-c", rest], env=variables, check=True)
            case "ENTRYPOINT":
                self.entry_point = json.loads(rest)
            case "CMD":
                self.command = json.loads(rest)
            case _:
                assert instruction in ("USER", "WORKDIR")

    def _copy(self, *words):
        *sources, target = words
        Path(target).mkdir(parents=True, exist_ok=True)
        if sources[0] == "--from=build":
            Path("build", Path(sources[1]).relative_to(self.root)).replace(target)
        elif sources == ["."]:
            shutil.copytree(self._context, target, symlinks=True, dirs_exist_ok=True)
        else:
            for source in sources:
                shutil.copy(self._context / source, target)

    def problems(self):
        return problems(*self.entry_point, *self.command, variables=self._host | self.environment)


def test_the_cpu_image_serves_and_drains_as_its_manifest_says(repository):
    image = Image("Containerfile.cpu", repository, INSTALL_OPTIONS="--default-torch")
    assert image.problems() == []
    assert "install --yes --no-install-recommends g++\n" in Path("apt-get.log").read_text()

    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes/cpu.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    program, verb, *words = container["args"]
    assert (program, verb) == ("vllm", "serve")
    words = [word for word in words if not word.startswith(("--host=", "--port="))]
    hub = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}
    with chatting(image.root / "opt/cairn", *words, environment=image.environment | hub) as serving:

        def probe(kind):
            return httpx.get(serving.url + container[f"{kind}Probe"]["httpGet"]["path"]).status_code

        assert [probe(kind) for kind in ("startup", "readiness", "liveness")] == [200] * 3
        body = CHAT | {"max_tokens": 300, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{serving.url}/v1/chat/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            serving.process.terminate()
            while (status := probe("readiness")) == 200:
                time.sleep(0.02)
            *_, last, done = lines
        assert (status, '"finish_reason":"length"' in last, done) == (503, True, "data: [DONE]")
        assert serving.wait_for_exit() == 0


def test_the_ascend_image_lacks_only_cann_and_a_card(repository, older_torch, monkeypatch):
    monkeypatch.setenv("UV_OVERRIDE", older_torch["UV_OVERRIDE"])
    set_env = Path("set_env.sh").resolve()
    page = (ROOT / "docs/operating.md").read_text()
    sets, options = re.search(r'SETS=(\S+) --build-arg INSTALL_OPTIONS="(.*)"', page).groups()
    image = Image(
        "Containerfile.ascend",
        repository,
        SETS=sets,
        INSTALL_OPTIONS=f"{options} --with torch=={OLDER} torch-npu=={OLDER}",
        CAIRN_TORCH_WHEELS=older_torch["CAIRN_TORCH_WHEELS"],
        CANN_SET_ENV=str(set_env),
    )
    folder = image.root / "opt/cairn"
    assert for_a_gpu(folder) == {"triton-ascend"}
    split = {"mooncake-transfer-engine-npu", "vllm-cairn-mooncake", "vllm-router"}
    assert split <= packages(folder).keys()

    def enter(*command):
        command = [*image.entry_point, *command]
        return subprocess.run(command, env=image.environment, capture_output=True, text=True)

    assert "Set CANN_SET_ENV" in enter("true").stderr
    set_env.write_text('echo Hello; export ASCEND_HOME_PATH="found$*"')
    assert enter("printenv", "ASCEND_HOME_PATH").stdout == "found\n"
    assert image.problems() == ["torch", "Ascend cards", "CANN"]
