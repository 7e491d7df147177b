"""`vllm serve` and `cairn doctor` beside a real torch_npu that cannot work."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from vllm_cairn_testkit.servers import server

ASCEND = {"CAIRN_DEVICE": "ascend"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    program = (
        "import sys, pathlib; sys.modules['torch_npu'] = None;"
        "from vllm_cairn_testkit.checkpoints import tiny_checkpoint;"
        f"tiny_checkpoint(pathlib.Path('{folder}'), 'qwen3')"
    )
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
    return str(folder)


@pytest.fixture
def cuda_torch(tmp_path):
    """The project's own torch, which is a CUDA build, ahead of this environment's."""
    (site,) = (Path(__file__).parents[4] / ".venv").glob("lib/python*/site-packages")
    telltale = "torch/lib/libc10_cuda.so"
    if (site / telltale).exists():
        for entry in (site / "torch", site / "nvidia", *site.glob("torch-*.dist-info")):
            (tmp_path / entry.name).symlink_to(entry)
    else:  # A host with a card has none, so there a CPU build gets the file that tells one.
        torch = Path(find_spec("torch").origin).parent
        (tmp_path / "torch/lib").mkdir(parents=True)
        for entry in {*torch.iterdir(), *torch.glob("lib/*")} - {torch / "lib"}:
            (tmp_path / entry.relative_to(torch.parent)).symlink_to(entry)
        (tmp_path / telltale).touch()
    return {"PYTHONPATH": str(tmp_path)}


def last_words(model, variables):
    with server(model, environment=variables) as failing:
        return failing.last_words()


def test_no_cann(model):
    assert "CANN: does not load" in last_words(model, ASCEND)


def test_cann_that_loads_but_is_incomplete(model, stub_cann, tmp_path):
    variables = ASCEND | stub_cann | {"ASCEND_HOME_PATH": str(tmp_path)}
    assert "torch_npu failed to import" in last_words(model, variables)


def test_cann_that_sees_no_card(model, stub_cann):
    assert "CANN sees 0 cards" in last_words(model, ASCEND | stub_cann)


def test_a_cuda_build_of_torch(model, stub_cann, cuda_torch):
    assert "a CUDA build" in last_words(model, ASCEND | stub_cann | cuda_torch)


def test_the_cpu_device_still_serves(model):
    with server(model, environment={"CAIRN_DEVICE": "cpu"}) as running:
        running.wait_until_ready()
        assert "Traceback" not in running.output()


def test_doctor_works_when_importing_torch_does_not():
    variables = os.environ | ASCEND | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    doctor = subprocess.run(["cairn", "doctor"], env=variables, capture_output=True, text=True)
    problems = [line for line in doctor.stdout.splitlines() if line.startswith("PROBLEM")]
    assert (doctor.returncode, doctor.stderr) == (1, "")
    assert any("import torch" in line and "fails" in line for line in problems)
    assert any("CANN" in line for line in problems)
