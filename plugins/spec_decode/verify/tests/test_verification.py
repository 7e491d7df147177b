"""Drafts of every length, which fail at every place, must change no answer."""

import json
import logging
from unittest import mock

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn_testkit.checkpoints import byte_tokenizer
from vllm_cairn_testkit.engines import engine, generate, preemptions, refusal, statistics
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import CRAMPED, random_prompt
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.transcripts import difference
from vllm_cairn_verify._budget import best_counts

pytestmark = pytest.mark.usefixtures("scripted")

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["stone", "moss"]}, "wet": {"type": "boolean"}},
    "required": ["kind", "wet"],
    "additionalProperties": False,
}
SERVING = CRAMPED | {
    "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}
}
KINDS = [
    {"temperature": 0, "repetition_penalty": 1.4},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "prompt_logprobs": 0},
    {"frequency_penalty": 1.0, "presence_penalty": 0.5, "logit_bias": {7: 5.0}},
    {"allowed_token_ids": [64, 65, 66, 67], "bad_words": ["ab", "cc"]},
    {"min_tokens": 9, "stop_token_ids": list(range(100, 200))},
    {"logprob_token_ids": [1, 2, 3]},
    {"structured_outputs": StructuredOutputsParams(json=SCHEMA)},
    {"max_tokens": None, "ignore_eos": True},  # It runs into the context's limit.
]


def answers(llm):
    params = [SamplingParams(**({"max_tokens": 60, "logprobs": 3, "seed": 1} | k)) for k in KINDS]
    return generate(llm, [random_prompt(25 + n, 256, n) for n in range(len(KINDS))], params)


@pytest.fixture(scope="module")
def expected(tiny_qwen3):
    with engine(tiny_qwen3, **SERVING, enforce_eager=True) as llm:
        return answers(llm)


@pytest.mark.parametrize("asynchronous", [True, False], ids=["async", "sync"])
def test_every_sampling_parameter_under_preemption(tiny_qwen3, expected, asynchronous):
    arguments = SERVING | {"async_scheduling": asynchronous, "num_gpu_blocks_override": 9}
    with engine(tiny_qwen3, **arguments, speculative_config=script(expected, 4)) as llm:
        outputs = answers(llm)
        counters, metrics = statistics(llm), {each.name: each for each in llm.get_metrics()}
        assert preemptions(llm) > 0
    assert difference(outputs, expected) < TOLERANCE
    text = byte_tokenizer().decode(outputs[-2].outputs[0].token_ids, skip_special_tokens=True)
    assert json.loads(text).keys() == {"kind", "wet"}
    assert len(outputs[-1].prompt_token_ids) + len(outputs[-1].outputs[0].token_ids) == 160
    assert 100 < counters["drafts_accepted"] < counters["drafts_verified"]
    # The scheduler does not count a step that ran for a request which had ended.
    reported = metrics["vllm:spec_decode_num_accepted_tokens"].value
    assert 0.9 * counters["drafts_accepted"] < reported <= counters["drafts_accepted"]
    assert (
        reported < metrics["vllm:spec_decode_num_draft_tokens"].value <= counters["drafts_verified"]
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("rejection_sample_method", "block"),
        ("use_local_argmax_reduction", True),
        ("num_speculative_tokens", 16),
    ],
)
def test_a_field_that_cannot_be_honoured(tiny_qwen3, field, value):
    assert field in refusal(tiny_qwen3, speculative_config=script([], 2) | {field: value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("draft_sample_method", "probabilistic"),
        ("max_model_len", 50),
        ("suffix_decoding_max_tree_depth", 5),
        ("draft_taps", "raw"),
    ],
)
def test_a_setting_that_nothing_reads_gets_a_warning(tiny_qwen3, key, value):
    arguments = {"speculative_config": script([], 2) | {key: value}}
    if key == "draft_taps":
        arguments = {"additional_config": {key: value}}
    with mock.patch.object(logging.getLogger("vllm.cairn.verify"), "warning") as warning:
        EngineArgs(tiny_qwen3, **arguments).create_engine_config()
    assert {call.args[1] for call in warning.call_args_list} == {key}


def test_adaptive_verification_without_a_confidence_head(tiny_qwen3):
    spec = script([], 2) | {"enable_adaptive_verification": True}
    assert "confidence head" in refusal(tiny_qwen3, speculative_config=spec)


@pytest.mark.parametrize(
    ("cost_of_a_token", "counts"), [(0.001, [3, 3]), (0.1, [3, 1]), (100.0, [0, 0])]
)
def test_the_budget_goes_to_the_likeliest_drafts(cost_of_a_token, counts):
    confidences = torch.tensor([[0.9, 0.9, 0.9], [0.5, 0.3, 0.9]])
    costs = 1 + cost_of_a_token * torch.arange(9.0)
    assert best_counts(confidences.numpy(), 2, costs.numpy()).tolist() == counts
