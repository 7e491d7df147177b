"""vLLM on a host where Triton-Ascend's driver is active."""

import os

import pytest


@pytest.fixture
def active(tmp_path):
    """The driver only asks CANN's compiler for its targets."""
    (compiler := tmp_path / "bisheng").write_text("#!/bin/sh\necho hiipu64\n")
    compiler.chmod(0o755)
    return {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}


def test_vllm_does_not_see_the_driver_and_triton_does(with_huawei, active):
    program = """if True:
        import sys
        import vllm.model_executor.models.qwen3_vl, vllm.triton_utils
        assert not vllm.triton_utils.HAS_TRITON
        for user in "triton.runtime.driver", "triton.compiler.compiler":
            assert "ascend" in sys.modules[user].backends
    """
    done = with_huawei("-c", program, **active, CAIRN_DEVICE="ascend-emulator")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("with_huawei", ["3.2"], indirect=True)
def test_vllm_alone_still_fails_with_it(with_huawei, active):
    """Once it does not, the driver need not be hidden for that reason."""
    done = with_huawei("-c", "import vllm.triton_utils", **active, VLLM_PLUGINS="")
    assert "triton.experimental" in done.stderr
