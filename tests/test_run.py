"""What ./run installs on each kind of host. The script and uv are real, and the packages empty."""

import os
import re
import shutil
import subprocess
import sys
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distributions
from pathlib import Path
from threading import Thread

import pytest

from vllm_cairn_testkit.wheels import publish

ROOT = Path(__file__).parents[1]
PINS = dict(re.findall(r"(?m)^([\w-]+)==([\w.]+)", (ROOT / "constraints.txt").read_text()))
FAMILY = "torch", "torchaudio", "torchcodec", "torchvision"
COMMON = {"project": "1", "vllm": PINS["vllm"]}
CUDA_STACK = COMMON | {name: PINS[name] for name in FAMILY} | {"nvidia-cublas": "1", "triton": "1"}
ASCEND_STACK = COMMON | {name: f"{PINS[name]}+cpu" for name in FAMILY}
ASCEND_STACK["torch-npu"] = PINS["torch-npu"]

PROJECT = """
[project]
name = "project"
version = "1"
dependencies = ["vllm"]
optional-dependencies = { all = [], testing = [], npu = ["torch-npu"] }

[dependency-groups]
dev = []

[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import os, shutil

def build_editable(folder, *_, **__):
    return os.path.basename(shutil.copy("project/project-1-py3-none-any.whl", folder))
"""


class Host:
    """A clone with an empty .venv, on a host whose /dev, /usr/local and home are in `folder`."""

    def __init__(self, folder):
        self.folder, self.clone = folder, folder / "clone"
        script = (ROOT / "run").read_text().replace("/dev/davinci", f"{folder}/dev/davinci")
        self.write("clone/run", script.replace("/usr/local", f"{folder}/usr/local"))
        self.write("clone/pyproject.toml", PROJECT)
        self.write("clone/backend.py", BACKEND)
        publish(self.clone, "project", "1")
        shutil.copy(ROOT / "constraints.txt", self.clone)
        for name in "tools", "installer/src":
            shutil.copytree(ROOT / name, self.clone / name)
        for name in "pyproject.toml", "hatch_build.py", "csrc/a.cpp", "startup/a.py":
            self.write(f"clone/plugins/a/a/{name}")
        self.write("clone/core/pyproject.toml")
        venv.create(self.clone / ".venv", symlinks=True)
        (self.clone / ".venv/bin/uv").symlink_to(shutil.which("uv"))

        requirements = {"vllm": [*FAMILY, "triton"], "torch": ["nvidia-cublas", "triton"]}
        for name, version in (CUDA_STACK | {"torch-npu": PINS["torch-npu"]}).items():
            publish(folder / "default", name, version, *requirements.get(name, ()))
        (folder / "wheels").mkdir()
        for name in FAMILY:
            shutil.copy(publish(folder / "mirror", name, ASCEND_STACK[name]), folder / "wheels")

    def write(self, name, text=""):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def run(self, *command, status=0, **variables):
        variables = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "HOME": str(self.folder),
            "UV_DEFAULT_INDEX": (self.folder / "default").as_uri(),
            "UV_OFFLINE": "1",  # So PyTorch's index is out of reach.
            "XDG_CONFIG_DIRS": os.devnull,
        } | variables
        command = ["bash", "clone/run", *(command or ["true"])]
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    def installed(self):
        (site,) = self.clone.glob(".venv/lib/python*/site-packages")
        return {each.name: each.version for each in distributions(path=[str(site)])}


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_a_host_without_a_card_gets_the_default_torch_and_no_cann(host):
    host.write("dev/davinci_manager")
    host.write("usr/local/Ascend/cann/set_env.sh", "export ASCEND_HOME_PATH=cann")
    host.run("printenv", "ASCEND_HOME_PATH", status=1, CAIRN_TORCH_WHEELS="wheels")
    assert host.installed() == CUDA_STACK


def test_a_card_converts_the_environment_once(host):
    host.run()
    host.write("dev/davinci12")
    host.run(CAIRN_DEVICE="cpu")
    assert host.installed() == CUDA_STACK
    host.run(CAIRN_TORCH_WHEELS="wheels")
    assert host.installed() == ASCEND_STACK
    assert host.run(CAIRN_DEVICE="cpu").stderr == ""


def test_the_stack_can_be_asked_for_and_stays_without_its_source(host):
    host.run(CAIRN_DEVICE="ascend", CAIRN_TORCH_WHEELS="wheels")
    assert host.run(CAIRN_DEVICE="cpu").stderr == ""
    host.write("clone/core/pyproject.toml", "# Changed")
    assert "setting up" in host.run(CAIRN_DEVICE="cpu").stderr
    assert host.installed() == ASCEND_STACK


@pytest.mark.parametrize("layout", ["mirror", "wheels"])
def test_a_mirror_is_an_index_or_a_page_of_files(host, layout):
    handler = partial(SimpleHTTPRequestHandler, directory=host.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{layout}"
        host.run(CAIRN_DEVICE="ascend", CAIRN_TORCH_WHEELS=url, UV_OFFLINE="0")
        server.shutdown()
    assert host.installed() == ASCEND_STACK


@pytest.mark.parametrize("source", ["", "absent", "default/torch"])
def test_without_a_cpu_build_there_is_one_message_and_no_change(host, source):
    host.run()
    failed = host.run(status=1, CAIRN_DEVICE="ascend", CAIRN_TORCH_WHEELS=source)
    message = failed.stderr.splitlines()[-1]
    assert message.startswith("run: Ascend needs the CPU build of torch")
    assert "Set CAIRN_TORCH_WHEELS" in message
    assert f"torch=={ASCEND_STACK['torch']}" in message
    assert host.run().stderr == ""
    assert host.installed() == CUDA_STACK


def test_a_companion_without_a_cpu_build_is_removed(host):
    host.run()
    (wheel,) = host.folder.glob("wheels/torchaudio-*")
    wheel.unlink()
    done = host.run(CAIRN_DEVICE="ascend", CAIRN_TORCH_WHEELS="wheels")
    assert "going on without torchaudio," in done.stderr
    assert host.installed() == {k: v for k, v in ASCEND_STACK.items() if k != "torchaudio"}


@pytest.mark.parametrize("folder", ["usr/local/Ascend/ascend-toolkit", "Ascend/cann"])
def test_cann_is_sourced_unless_one_already_is(host, folder):
    host.write("dev/davinci0")
    script = 'echo Hello; false; export ASCEND_HOME_PATH="found$UNSET$*"'
    host.write(f"{folder}/set_env.sh", script)
    command = "printenv", "ASCEND_HOME_PATH"
    assert host.run(*command, CAIRN_TORCH_WHEELS="wheels").stdout == "found\n"
    assert host.run(*command, ASCEND_HOME_PATH="chosen").stdout == "chosen\n"


def test_torch_npu_is_pinned_to_the_series_of_torch():
    assert PINS["torch-npu"].split(".")[:2] == PINS["torch"].split(".")[:2]
