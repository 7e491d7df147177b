"""What `cairn-install` chooses. It, uv and the root package are real, and the others are empty."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest

from vllm_cairn_testkit.wheels import publish

ROOT = Path(__file__).parents[1]
PINS = dict(re.findall(r"(?m)^([\w-]+)==([\w.]+)", (ROOT / "constraints.txt").read_text()))
FAMILY = "torch", "torchaudio", "torchcodec", "torchvision"
COMMON = {"pip": "1", "vllm": PINS["vllm"]}
CPU_BUILDS = {name: f"{PINS[name]}+cpu" for name in FAMILY}
DEFAULT_BUILDS = {name: PINS[name] for name in FAMILY} | {"nvidia-cublas": "1"}
HUAWEIS = {name: PINS[name] for name in ("torch-npu", "triton-ascend")} | {"pybind11": "1"}
GPU_ONLY = {"flashinfer-python": "1", "nvtx": PINS["nvtx"], "triton": "1"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    for project in ROOT, ROOT / "installer":
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder / "dist"]
        subprocess.run(build, cwd=project, check=True)
    for file in [ROOT / "core/pyproject.toml", *ROOT.glob("plugins/*/*/pyproject.toml")]:
        project = tomllib.loads(file.read_text())["project"]
        name, needs = project["name"], ["vllm"]
        needs += ['torch-npu; extra == "npu"'] * (name == "vllm-cairn-ascend")
        shutil.copy(publish(folder / "ours", name, project["version"], *needs), folder / "dist")
        # A stranger's, which fits the root package's range as well, and is newer.
        publish(folder / "default", name, f"{project['version']}.post1", "stranger")

    needs = {"vllm": [*FAMILY, *GPU_ONLY], "torch": ["nvidia-cublas"], "triton-ascend": ["triton"]}
    everything = COMMON | DEFAULT_BUILDS | HUAWEIS | GPU_ONLY | {"stranger": "1", "more": "1"}
    for name, version in [*everything.items(), ("vllm", "0.1"), ("vllm", "99")]:
        publish(folder / "default", name, version, *needs.get(name, ()))
    (folder / "torch").mkdir()
    for name, version in CPU_BUILDS.items():
        shutil.copy(publish(folder / "mirror", name, version), folder / "torch")
    return folder


class Host:
    def __init__(self, built, folder):
        self.built, self.folder, self.target = built, folder, folder / "server"
        self.dist = shutil.copytree(built / "dist", folder / "our wheels")
        venv.create(folder / "tool", symlinks=True)
        (folder / "tool/bin/uv").symlink_to(shutil.which("uv"))
        self.get_installer(*self.dist.glob("vllm_cairn_installer-*"))

    def get_installer(self, *source):
        self._run("uv", "pip", "install", "--python=tool", "--no-deps", "--reinstall", *source)

    def install(self, *arguments, status=0, torch="torch"):
        source = str(self.built / torch) if torch else ""
        return self._run("cairn-install", self.target, *arguments, status=status, source=source)

    def _run(self, program, *arguments, status=0, source=""):
        variables = {
            "PATH": os.defpath,
            "HOME": str(self.folder),
            "CAIRN_TORCH_WHEELS": source,
            "UV_COMPILE_BYTECODE": "0",
            "UV_DEFAULT_INDEX": (self.built / "default").as_uri(),
            "UV_OFFLINE": "1",  # So PyTorch's index is out of reach.
            "XDG_CONFIG_DIRS": os.devnull,
        }
        (site,) = self.folder.glob("tool/lib/python*/site-packages")
        (site / "requirements.pth").write_text(sysconfig.get_path("purelib"))
        command = [self.folder / "tool/bin" / program, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    def installed(self, ours=False):
        found = distributions(path=[*map(str, self.target.glob("lib/python*/site-packages"))])
        return {each.name: each.version for each in found if ("cairn" in each.name) == ours}


@pytest.fixture
def host(built, tmp_path):
    return Host(built, tmp_path)


def test_a_cpu_gets_the_pinned_versions_and_nothing_for_a_gpu_or_of_a_stranger(host):
    host.install("cpu")
    assert host.installed() == COMMON | CPU_BUILDS
    assert "vllm-cairn-w4a8" in host.installed(ours=True)
    assert "vllm-cairn-pp" not in host.installed(ours=True)


def test_without_pytorchs_index_a_cpu_gets_the_default_torch_until_there_is_a_source(host):
    assert "Going on with the default build" in host.install("cpu", torch=None)
    assert host.installed() == COMMON | DEFAULT_BUILDS
    host.install("parallel")
    assert host.installed() == COMMON | CPU_BUILDS
    assert {"vllm-cairn-pp", "vllm-cairn-w4a8"} <= host.installed(ours=True).keys()


def test_the_default_torch_can_be_asked_for(host):
    assert "CPU build" not in host.install("cpu", "--default-torch")
    assert host.installed() == COMMON | DEFAULT_BUILDS


def test_the_emulator_gets_triton(host):
    host.install("all")
    assert host.installed() == COMMON | CPU_BUILDS | {"triton": "1"}


def test_a_card_gets_huaweis_packages_and_never_triton(host):
    for sets in "npu", "plan":
        host.install(sets)
        assert host.installed() == COMMON | CPU_BUILDS | HUAWEIS


def test_further_packages_and_another_version(host):
    host.install("cpu", "--with", "more", "vllm==0.1")
    assert host.installed() == COMMON | CPU_BUILDS | {"more": "1", "vllm": "0.1"}


@pytest.mark.parametrize(
    ("arguments", "torch", "status", "message"),
    [
        (["cpu,gpu"], "torch", 2, "'gpu' is no plugin set. The sets are: cpu, ascend"),
        (["npu", "--default-torch"], "torch", 1, "Drop --default-torch"),
        (["npu"], None, 1, "Ascend needs the CPU build of torch"),
        (["cpu"], "absent", 1, "could not be installed from CAIRN_TORCH_WHEELS"),
        (["cpu", "--default-torch", "--with", "absent"], None, 1, "uv could not install"),
    ],
)
def test_a_refusal_installs_nothing(host, arguments, torch, status, message):
    assert message in host.install(*arguments, torch=torch, status=status).splitlines()[-1]
    assert host.installed() == {}


def test_a_wheel_for_another_machine_is_not_sought_on_the_index(host):
    (wheel,) = host.dist.glob("vllm_cairn_cpu-*")
    wheel.rename(wheel.with_name(wheel.name.replace("-any", "-linux_s390x")))
    assert "has no wheel of vllm-cairn-cpu for" in host.install("cpu", status=1)
    assert not host.target.exists()


def test_an_installer_that_was_asked_for_by_name_does_not_guess(host):
    host.get_installer("--no-index", "--find-links", host.dist, "vllm-cairn-installer")
    assert "Run it from a git URL" in host.install("cpu", status=1)


def test_another_environment_is_left_alone(host):
    venv.create(host.target)
    assert "Name a new folder" in host.install("cpu", status=1)
    assert host.installed() == {}
