"""Each kind of draft, against its oracle."""

import pytest

from vllm_cairn_testkit.drafts import check_draft_model, tiny_draft
from vllm_cairn_testkit.engines import refusal
from vllm_cairn_testkit.reference import Reference


@pytest.mark.parametrize(
    "kind", ["eagle3", *(pytest.param(k, marks=pytest.mark.slow) for k in ("eagle", "draft_model"))]
)
def test_the_answers_and_the_draft_logits(tmp_path, tiny_qwen3, kind):
    check_draft_model(tiny_draft(tmp_path, kind, tiny_qwen3, Reference(tiny_qwen3)))


def test_a_draft_on_fewer_ranks_than_the_model(tiny_qwen3):
    spec = {"model": tiny_qwen3, "num_speculative_tokens": 2, "draft_tensor_parallel_size": 1}
    assert "Set it to 2" in refusal(tiny_qwen3, tensor_parallel_size=2, speculative_config=spec)
