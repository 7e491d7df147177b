"""Experts that are spread over real ranks."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import refusal
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import checked_engine


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("experts"), "qwen3_moe")


def test_two_engines_hold_half_each_and_choose_the_exchange_by_size(tiny):
    layout = {"data_parallel_size": 2, "enable_expert_parallel": True}
    # Every long prompt of the transcript is then one step of more than 256 tokens.
    with checked_engine(tiny[0], **layout, enforce_eager=True, max_num_batched_tokens=400) as both:
        before = both.statistics()
        params = SamplingParams(max_tokens=9, ignore_eos=True, logprobs=3, seed=0)
        alone = both.run(both.ask(1, random_prompt(20, 256, 0), params))
        after = both.statistics()
    assert tiny[1].worst_error([alone]) < TOLERANCE
    assert [each["experts_here"] for each in after] == [4, 4]
    assert after[0]["idle_steps"] - before[0]["idle_steps"] >= 9
    assert after[0]["all_to_all_exchanges"] == before[0]["all_to_all_exchanges"] > 0
    assert after[0]["all_gather_exchanges"] > before[0]["all_gather_exchanges"]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"all2all_backend": "deepep_low_latency"}, "expert_exchange"),
        ({"expert_placement_strategy": "round_robin"}, "Start without it"),
    ],
)
def test_flags_that_cannot_be_honoured(tiny, arguments, remedy):
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    assert remedy in refusal(tiny[0], **layout, **arguments)


def test_more_ranks_than_experts(tmp_path):
    model, _ = tiny_architecture(tmp_path, "qwen3_moe", num_experts=3)
    message = refusal(model, tensor_parallel_size=4, enable_expert_parallel=True)
    assert "has 3 experts" in message
    assert "without --enable-expert-parallel" in message
