"""Drafts whose number follows what they gain, and draft models that are quantized unasked."""

import itertools
from unittest import mock

import pytest
from vllm import SamplingParams

from vllm_cairn_eagle._backlog import TokenBacklog
from vllm_cairn_testkit.drafts import recorded_drafting, tiny_draft, worst_logit_error
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import (
    CHUNKED,
    LONG_PROMPT,
    difference,
    plain_transcript,
    transcript,
)
from vllm_cairn_verify._pacing import Pacer
from vllm_cairn_verify.drafts import FeatureBacklog

PACED = {"fixed_drafts": False}  # The default, which other tests do without.


def error_after_rests(draft, **arguments):
    """In a draft's logits, when most steps want no drafts, nor any for a prompt that others hit."""
    expected, depths = plain_transcript(draft.target), itertools.cycle((0, 0, 0, 3, 0, 2))
    arguments |= {"speculative_config": dict(draft.spec), "additional_config": PACED}
    with engine(draft.target, **CHUNKED, **arguments) as llm, recorded_drafting() as records:

        def ask(prompts, params):
            own = depths
            if len(prompts[0]) >= len(LONG_PROMPT):
                own = itertools.repeat(0 if prompts[0] == LONG_PROMPT else 3)
            with mock.patch.object(Pacer, "next_depth", side_effect=own):
                return generate(llm, prompts, params)

        assert difference(transcript(ask), expected) < TOLERANCE
    assert any(len(text) >= len(LONG_PROMPT) for text, _, _ in records)
    return worst_logit_error(draft, records[::2])


@pytest.mark.parametrize(
    ("kind", "backlog", "method"),
    [
        ("draft_model", TokenBacklog, "_read"),
        ("draft_model", TokenBacklog, "_index"),
        ("eagle3", FeatureBacklog, "_catch_up"),
        ("dspark", FeatureBacklog, "_catch_up"),
    ],
)
def test_a_draft_catches_up_after_a_rest(tmp_path, tiny_qwen3, kind, backlog, method):
    draft = tiny_draft(tmp_path, kind, tiny_qwen3, Reference(tiny_qwen3))
    assert error_after_rests(draft) < TOLERANCE
    with mock.patch.object(backlog, method, return_value=None):
        assert error_after_rests(draft, enforce_eager=True) > 10 * TOLERANCE


@pytest.mark.parametrize("layout", ["TP2", "PCP2", "PP2+TP2"])
def test_ranks_pace_alike(tiny_qwen3, layout):
    spec = {"method": "draft_model", "model": tiny_qwen3, "num_speculative_tokens": 3}
    arguments = arguments_for(layout) | {"additional_config": PACED, "max_model_len": 256}
    params = SamplingParams(max_tokens=160, seed=0, logprobs=3, ignore_eos=True)
    with engine(tiny_qwen3, speculative_config=spec, **arguments) as llm:
        outputs = generate(llm, [random_prompt(n, 256, n) for n in (5, 40, 70)], params)
        counters = llm.collective_rpc("cairn_statistics")[-1]
    assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE
    steps = 3 * 159 - counters["drafts_accepted"]
    assert 0 < counters["drafts_verified"] < steps  # The second spell has none, to time a step.


def test_a_float_draft_is_quantized_unless_that_is_declined():
    spec = {"method": "draft_model", "model": "distilbert/distilgpt2", "num_speculative_tokens": 2}
    params, texts = SamplingParams(max_tokens=40, temperature=0), []
    for options in {}, {"quantize_draft": False}:
        arguments = {"speculative_config": dict(spec), "additional_config": options}
        with engine("openai-community/gpt2", max_model_len=128, **arguments) as llm:
            texts += [llm.generate("The history of the city", params)[0].outputs[0].text]
            assert statistics(llm)["drafts_accepted"] > 15
            (method,) = llm.collective_rpc(
                lambda w: w._state.parts.draft_passes[0].model._config.model_config.quantization
            )
        assert method == (None if options else "w4a8")
    assert texts[0] == texts[1]
