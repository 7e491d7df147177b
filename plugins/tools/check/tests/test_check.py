"""`cairn check` on the CPU."""

import subprocess
import sys

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine, generate, refusal, statistics


def test_a_wrong_kernel_fails_its_own_lines_even_behind_a_right_one(install_plugin):
    install_plugin(
        "wrong",
        """
        import torch
        from vllm_cairn.kernels import Kernel, Operation

        @Operation
        def double(x):
            return 2 * x

        @hookimpl
        def cairn_examples():
            from vllm_cairn.checks import Example
            return [Example("double", "ones", lambda device: lambda: double(torch.ones(3)))]

        @hookimpl
        def cairn_kernels():
            slowly = lambda x: 2 * x.expand(10**7, 3).amax(0)
            right = Kernel(double, "right", slowly, priority=1)
            return [right, Kernel(double, "wrong", lambda x: 3 * x)]
        """,
    )
    program = "import sys; from vllm_cairn._cli import main; sys.exit(main(['check']))"
    check = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    lines = check.stdout.splitlines()
    (failed,) = [line for line in lines if "FAILED" in line]
    assert check.returncode == 1
    assert failed.split()[:4] == ["double", "ones", "wrong", "5.0e-01"]
    assert sum(" cpu " in line and line.endswith("ok") for line in lines) >= 18
    served = {line.split()[2]: line.split()[3:5] for line in lines if line.startswith("tiny ")}
    assert served.pop("eager") == ["0", "replays"]
    graphs = "FULL_DECODE_ONLY", "FULL", "PIECEWISE"
    assert [served.pop(mode) for mode in graphs] == [["11", "replays"]] * 3
    assert set(served) == {"sampling", "grammar", "hybrid", "drafts"}
    assert lines[-2].split()[:2] + lines[-2].split()[-2:] == ["double", "ones", "right", "portable"]
    assert lines[-1].endswith("""'{"preferred_kernels": {"double": "portable"}}'""")


def test_a_preference(tiny_qwen3):
    wishes = {"preferred_kernels": {"rms_norm": "portable", "act_and_mul": "cpu"}}
    with engine(tiny_qwen3, enforce_eager=True, additional_config=wishes) as llm:
        generate(llm, [[1, 2]], SamplingParams(max_tokens=1))
        calls = statistics(llm)["kernels"]
    assert (list(calls["rms_norm"]), list(calls["act_and_mul"])) == (["portable"], ["cpu"])


@pytest.mark.parametrize(
    ("wish", "words"),
    [({"rms_nrom": "cpu"}, "rms_norm"), ({"linear": "portable"}, "Name one of cpu.")],
)
def test_a_preference_that_cannot_be_met(tiny_qwen3, wish, words):
    assert words in refusal(tiny_qwen3, additional_config={"preferred_kernels": wish})
