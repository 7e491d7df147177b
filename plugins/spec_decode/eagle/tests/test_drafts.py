"""Each kind of draft, against its oracle."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.drafts import check_draft_model, tiny_draft
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference


@pytest.mark.parametrize(
    "kind", ["eagle3", *(pytest.param(k, marks=pytest.mark.slow) for k in ("eagle", "draft_model"))]
)
def test_the_answers_and_the_draft_logits(tmp_path, tiny_qwen3, kind):
    check_draft_model(tiny_draft(tmp_path, kind, tiny_qwen3, Reference(tiny_qwen3)))


@pytest.mark.slow
def test_a_draft_that_asks_for_fewer_ranks_runs_on_the_models(tiny_qwen3):
    spec = {"model": tiny_qwen3, "num_speculative_tokens": 2, "draft_tensor_parallel_size": 1}
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=3, ignore_eos=True)
    with engine(tiny_qwen3, tensor_parallel_size=2, speculative_config=spec) as llm:
        outputs = generate(llm, [range(5, 30)], params)
        assert statistics(llm)["drafts_accepted"] >= 4
    assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE
