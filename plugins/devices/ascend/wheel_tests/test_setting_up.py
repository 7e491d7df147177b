"""./run in a fresh clone, with real packages, as on a host with a card.

The pinned torch's CPU build is on PyTorch's index, which is not asked. The clone pins this
environment's CPU build and torch_npu instead.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]


@pytest.fixture
def clone(tmp_path):
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "clone" / name)
    pins = (ROOT / "constraints.txt").read_text()
    for name in "torch", "torch-npu":
        pins = re.sub(rf"(?m)^{name}==.*", f"{name}=={version(name).partition('+')[0]}", pins)
    (tmp_path / "clone/constraints.txt").write_text(pins)
    yield tmp_path / "clone"
    shutil.rmtree(tmp_path / "clone")


def test_the_stack_gets_as_far_as_asking_cann_for_a_card(clone, tmp_path, stub_cann):
    torch, wheels = f"torch=={version('torch')}", tmp_path / "wheels"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", wheels]
    subprocess.run([*download, torch], check=True)
    (overrides := tmp_path / "overrides.txt").write_text(torch)  # vLLM asks for the pinned one.
    choice = {"CAIRN_DEVICE": "ascend", "CAIRN_TORCH_WHEELS": wheels, "UV_OVERRIDE": overrides}

    def run(*command):
        variables = os.environ | stub_cann | choice | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        done = subprocess.run([clone / "run", *command], env=variables, capture_output=True)
        return (done.stdout + done.stderr).decode()

    program = "import torch, torch_npu; print('Imported', torch.__version__, torch.version.cuda)"
    assert f"Imported {version('torch')} None" in run("python", "-c", program)
    installed = run("uv", "pip", "freeze")
    assert re.findall(r"(?m)^(?:nvidia|cuda|triton)[\w-]*", installed) == ["triton-ascend"]
    (clone / "model").mkdir()
    (clone / "model/config.json").write_text(
        '{"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}'
    )
    program = f"import vllm; vllm.LLM('{clone}/model', skip_tokenizer_init=True)"
    assert "CANN sees 0 cards" in run("python", "-c", program)
