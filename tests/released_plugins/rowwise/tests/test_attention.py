"""Real engines against transformers, at every generated position."""

import pytest
from vllm import SamplingParams
from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import LONG_PROMPT


@pytest.fixture(autouse=True)
def _without_paged(monkeypatch):
    """vllm-cairn-paged may be installed too, and claims the same role."""
    monkeypatch.setenv("CAIRN_PLUGINS", "rowwise,cpu,graphs")


def test_it_matches_transformers_however_requests_are_scheduled(tiny_qwen3):
    counters = check_architecture(tiny_qwen3, Reference(tiny_qwen3))
    assert "row_attention" in counters["kernels"]


def test_windows_and_soft_caps_over_a_long_prompt(tiny_windowed):
    params = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=5, seed=0)
    with engine(tiny_windowed, max_model_len=400) as llm:
        outputs = generate(llm, [LONG_PROMPT], params)
        assert "row_attention" in statistics(llm)["kernels"]
    assert Reference(tiny_windowed).worst_error(outputs) < TOLERANCE
