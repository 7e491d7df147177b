"""What ./run installs on a host with a card, resolved for such hosts on the default index.

PyTorch's index is not asked. An empty wheel stands for its torch, with the requirements of the CPU
build that this environment has.
"""

import re
import runpy
import subprocess
import sys
import zipfile
from importlib.metadata import requires
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]
SCRIPT = runpy.run_path(str(ROOT / "tools/ascend_stack.py"))
TORCH = SCRIPT["STACK"].cpu_build("torch")
TRITON = sys.modules["vllm_cairn_installer.stack"].TRITON_ASCEND


@pytest.fixture
def cpu_torch(tmp_path):
    version = TORCH.split("==")[1]
    fields = ["Metadata-Version: 2.1", "Name: torch", f"Version: {version}"]
    fields += [f"Requires-Dist: {each}" for each in requires("torch")]
    with zipfile.ZipFile(tmp_path / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"torch-{version}.dist-info/METADATA", "\n".join(fields))
    return tmp_path


def resolve(requirements, *options):
    command = ["uv", "pip", "compile", "-", "--python", sys.executable, "--no-header", *options]
    done = subprocess.run(
        command, input="\n".join(requirements), cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return re.findall(r"(?m)^[\w.-]+==\S+", done.stdout)


# The glibc of openEuler 22.03. Those of Ubuntu 22.04 and openEuler 24.03 take the same wheels.
@pytest.mark.parametrize("platform", ["x86_64-manylinux_2_34", "aarch64-manylinux_2_34"])
@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_everything_has_a_wheel_and_nothing_is_for_cuda(cpu_torch, tmp_path, platform, python):
    (tmp_path / "excludes").write_text("\n".join(SCRIPT["EXCLUDED"]))
    host = ["--python-platform", platform, "--python-version", python, "--find-links", cpu_torch]
    options = ["--constraints", "constraints.txt", "--excludes", tmp_path / "excludes"]
    pins = resolve(["-e .[all,testing,npu]", TORCH], *host, *options, "--group", "dev")

    names = {pin.split("==")[0] for pin in pins}
    assert TORCH in pins
    assert {"vllm", "torch-npu", "decorator", "scipy"} <= names
    assert [name for name in names if re.search("cuda|nvidia|triton|flashinfer", name)] == []
    pins = resolve([*pins, *TRITON], *host, *options, "--no-deps")
    assert any(pin.startswith("triton-ascend==") for pin in pins)
    # Apart, because Cairn's own packages are built from source.
    assert resolve(pins, *host, "--no-deps", "--only-binary", ":all:") == pins
