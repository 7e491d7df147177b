import os
from importlib.util import find_spec

import pytest

import vllm_cairn_ascend_emulator

# Before anything imports vLLM, which chooses its platform once.
os.environ["CAIRN_DEVICE"] = "ascend-emulator"
os.environ["CAIRN_EMULATOR_STRICT"] = "1"
vllm_cairn_ascend_emulator.install()


@pytest.fixture(scope="session")
def wide_heads(tmp_path_factory):
    """A tiny Qwen3 whose heads fused infer attention takes."""
    from vllm_cairn_testkit.checkpoints import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), "qwen3", head_dim=64)


@pytest.fixture
def without_triton(monkeypatch):
    """Leaves to torch_npu's operators and the portable path what Triton kernels would take."""
    if find_spec("vllm_cairn_ascend_triton"):
        monkeypatch.setenv("CAIRN_PLUGINS", "-ascend-triton")
