"""A tiny Whisper against transformers."""

from unittest import mock

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from vllm_cairn_encoder_decoder import _cache
from vllm_cairn_testkit.engines import (
    engine,
    portable_operations,
    preemptions,
    refusal,
    statistics,
)
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.transcripts import difference
from vllm_cairn_testkit.whisper import Listener, request, sound, tiny_whisper

# Two have the same sound, and one has more tokens than the encoder has rows.
CASES = [(sound(seed), random_prompt(n, 256, n)) for seed, n in enumerate((0, 3, 120, 124, 30))]
CASES.append((CASES[1][0], [7]))
PARAMS = [
    SamplingParams(max_tokens=14, ignore_eos=True, logprobs=3, seed=n, temperature=n % 2)
    for n in range(len(CASES))
]
SMALL = {"max_num_batched_tokens": 320, "block_size": 128, **arguments_for("TP1")}
# Three requests start, and the third cannot grow beyond its first block.
CRAMPED = SMALL | {"num_gpu_blocks_override": 7}
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("whisper"))


def listen(llm, cases=CASES):
    return llm.generate([request(*case) for case in cases], PARAMS[: len(cases)], use_tqdm=False)


def errors(path, outputs, cases=CASES):
    pairs = zip(cases, outputs, strict=True)
    return torch.cat([Listener(path, samples).errors([output]) for (samples, _), output in pairs])


def test_graphs_preemption_and_bad_requests(path):
    with engine(path, **CRAMPED) as llm:
        assert llm.llm_engine.get_supported_tasks() == ("transcription",)
        assert errors(path, listen(llm)).max() < TOLERANCE
        assert preemptions(llm)
        assert statistics(llm)["graph_replays"] > 20

        def spoil(worker):
            def refuse_silence(_, arguments):
                if arguments[0].std() == 0:
                    raise ValueError("it is silent")

            worker.get_model().model.encoder.register_forward_pre_hook(refuse_silence)

        llm.collective_rpc(spoil)
        bad = [{"prompt_token_ids": [1]}, request(np.zeros(99, np.float32), [1])]
        *failed, good = llm.generate([*bad, request(*CASES[1])], PARAMS[0], use_tqdm=False)
    assert "nothing for the model's encoder" in failed[0].outputs[0].stop_reason
    assert "it is silent" in failed[1].outputs[0].stop_reason
    assert errors(path, [good], CASES[1:2]).max() < TOLERANCE


@SLOW
def test_a_row_too_few_of_the_encoder_shows(path):
    held = _cache.CrossIndex.rows_held

    def one_short(index, view):
        rows = held(index, view).rows
        return _cache.Batch(
            tuple(_cache.Row(r.kind, r.request, r.start - 1, r.count) for r in rows)
        )

    with (
        engine(path, enforce_eager=True) as llm,
        mock.patch.object(_cache.CrossIndex, "rows_held", one_short),
    ):
        outputs = listen(llm)
    assert errors(path, outputs).max() > 10 * TOLERANCE


@SLOW
@pytest.mark.parametrize("layout", ["TP1", "TP2"])
def test_drafts(path, scripted, layout):
    with engine(path, enforce_eager=True, async_scheduling=False) as llm:
        expected = listen(llm)
    arguments = CRAMPED | arguments_for(layout) | {"speculative_config": script(expected, 3)}
    with engine(path, **arguments) as llm:
        outputs, counters = listen(llm), statistics(llm)
        assert preemptions(llm)
    assert difference(outputs, expected) < TOLERANCE
    assert errors(path, outputs).max() < TOLERANCE
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]
    assert counters["graph_replays"]


@SLOW
def test_16_bits_have_kernels(path):
    with engine(path, **CRAMPED, dtype="float16") as llm:
        outputs, counters = listen(llm), statistics(llm)
    assert errors(path, outputs).max() < 0.05
    assert counters["graph_replays"]
    attention = {"cache_write", "paged_attention", "attention_with_lse"}
    assert attention <= counters["kernels"].keys() - portable_operations(counters)


@SLOW
def test_sleep(path):
    with engine(path, **SMALL, enable_sleep_mode=True) as llm:
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            assert errors(path, listen(llm, CASES[:2]), CASES[:2]).max() < TOLERANCE


@SLOW
def test_int8_weights(path):
    with engine(path, **SMALL, dtype="bfloat16", quantization="w8a8") as llm:
        outputs, counters = listen(llm), statistics(llm)
    print("typical error:", error := errors(path, outputs).median())
    assert error < errors(path, outputs, CASES[::-1]).median() / 3
    assert "int8_linear" in counters["kernels"]


@SLOW
@pytest.mark.host
@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("PP2", "Pipeline parallelism is not supported"),
        ("PCP2", "cannot run with --prefill-context-parallel-size"),
        ("TP2+SP", "would take the encoder's output for tokens"),
    ],
)
def test_layouts_that_are_refused(path, capfd, layout, cause):
    refused = r"not supported|cannot run|initialization failed"
    with pytest.raises(Exception, match=refused) as caught, engine(path, **arguments_for(layout)):
        pass
    assert cause in str(caught.value) + "".join(capfd.readouterr())


def test_what_cannot_go_with_an_encoder_is_refused(path):
    message = refusal(path, enable_prefix_caching=True, enable_lora=True, kv_cache_dtype="fp8")
    for flag in "--enable-prefix-caching", "--enable-lora", "--kv-cache-dtype":
        assert f"An encoder-decoder model cannot run with {flag}" in message
