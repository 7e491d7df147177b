"""A context that is longer than a model's table of positions."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt

SHORT = {"max_position_embeddings": 64}
SCALED = {"rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 32}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_parameters": SCALED | {"rope_type": "yarn"}}
LINEAR = {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}
PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=5, seed=0)


@pytest.fixture(autouse=True)
def allowed(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")


@pytest.mark.parametrize(
    ("family", "rope"), [("qwen3", {}), ("qwen3", YARN), ("llama", {"rope_parameters": LLAMA3})]
)
def test_angles_go_on_turning(tmp_path, family, rope):
    path = tiny_checkpoint(tmp_path, family, **SHORT, **rope)
    with engine(path, enforce_eager=True) as llm:
        outputs = generate(llm, [random_prompt(150, 256, 0)], PARAMS)
    assert Reference(path).worst_error(outputs) < TOLERANCE


@pytest.mark.parametrize(("family", "rope", "most"), [("gpt2", {}, 64), ("qwen3", LINEAR, 128)])
def test_a_table_that_cannot_grow_is_refused(tmp_path, family, rope, most):
    message = refusal(tiny_checkpoint(tmp_path, family, **SHORT, **rope), enforce_eager=True)
    assert f"has only {most} positions. Give --max-model-len {most} or less." in message
