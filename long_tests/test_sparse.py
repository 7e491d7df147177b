"""DeepSeek V3.2, V4 and V4.1 beside the other features."""

import functools
from functools import partial

import pytest
import torch
from vllm import SamplingParams

from vllm_cairn.caches import PagedLayer
from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.drafts import check_draft_model, tiny_draft
from vllm_cairn_testkit.engines import engine, engines, generate, refusal, statistics
from vllm_cairn_testkit.int8_checkpoints import modelslim_copy
from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.transcripts import CHUNKED, check_drafts, check_transcript, plain_transcript

MODELS = V32, V4, V41 = "deepseek_v32", "deepseek_v4", "deepseek_v41"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: tiny_architecture(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def draft(tmp_path_factory, tiny):
    return functools.cache(
        lambda name, kind: tiny_draft(tmp_path_factory.mktemp(kind), kind, *tiny(name))
    )


@pytest.mark.parametrize("mode", ["NONE", "FULL", "PIECEWISE"])
@pytest.mark.parametrize("name", MODELS)
def test_every_scenario(tiny, name, mode):
    counters = check_architecture(*tiny(name), compilation_config={"cudagraph_mode": mode})
    assert (counters.get("graph_replays", 0) > 50) == (mode != "NONE")


def test_the_published_ratio_of_128_in_chunks_that_end_inside_its_runs(tmp_path):
    path, reference = tiny_architecture(tmp_path, V4, compress_rate_hca=128, sliding_window=128)
    check_transcript(path)
    assert reference.worst_error(plain_transcript(path)) < TOLERANCE


def test_v4_as_transformers_saves_it(tiny, tmp_path):
    path, reference = tiny(V4)
    reference.module.save_pretrained(tmp_path)
    check_architecture(str(tmp_path), reference, tokenizer=path, async_scheduling=False)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, layout) for name in MODELS for layout in ("TP2+EP", "PP2")),
        *((V32, "TP2+SP+PCP2"), (V4, "TP2+SP+PCP2"), (V41, "TP2+SP+PCP2"), (V4, "DP2+EP")),
    ],
)
def test_a_layout(tiny, name, layout):
    first, *_ = check_transcript(tiny(name)[0], **arguments_for(layout))
    assert first["graph_replays"] > 20
    assert bool(first.get("pipeline_bytes_sent")) == ("PP2" in layout)
    assert bool(first.get("split_tokens")) == ("PCP" in layout)


@pytest.mark.parametrize("name", MODELS)
def test_drafts_that_fail_at_every_place(tiny, name, scripted):
    check_drafts(tiny(name)[0], script(plain_transcript(tiny(name)[0]), drafts=5))


@pytest.mark.parametrize(
    ("name", "kind"), [(V32, "mtp"), (V4, "mtp"), (V4, "dspark"), (V41, "dspark")]
)
def test_the_draft_in_the_checkpoint(draft, name, kind):
    check_draft_model(draft(name, kind))


@pytest.mark.parametrize(
    ("name", "kind", "layout"),
    [
        (V4, "mtp", "PP2"),
        (V4, "dspark", "DP2+EP"),
        (V41, "dspark", "PP2"),
        (V4, "dspark", "TP2+SP"),
    ],
)
def test_such_a_draft_on_several_ranks(draft, name, kind, layout):
    made = draft(name, kind)
    check_drafts(made.target, made.spec, **arguments_for(layout))


def test_the_wrong_method_for_a_checkpoints_draft(draft):
    made = draft(V4, "mtp")
    spec = made.spec | {"method": "dspark"}
    assert "or else mtp" in refusal(made.target, speculative_config=spec, **CHUNKED)


def changed_by_idle_steps(worker):
    """Compares all but block 0, which is no request's."""
    caches = [x.cache for x in worker.get_model().modules() if isinstance(x, PagedLayer)]
    parts = [part[1:] for cache in caches for part in (cache.keys, cache.values)]
    now = [part.clone() for part in parts]
    before, worker.kept = getattr(worker, "kept", now), now
    assert any(part.any() for part in parts)
    return not all(map(torch.equal, before, now))


@pytest.mark.parametrize("name", MODELS)
def test_idle_steps_leave_every_state_as_it_was(tiny, name, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    path, reference = tiny(name)
    prompt = random_prompt(70, 256, seed=0)

    def ask(rank, prompt, tokens):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=3, seed=0)
        return both.run(both.ask(rank, prompt, params))

    def changed():
        call = both.client.engine_core.call_utility_all_async
        return [each[0] for each in both.run(call("collective_rpc", changed_by_idle_steps))]

    with engines(path, **CHUNKED, **arguments_for("DP2+EP")) as both:
        outputs = [ask(0, prompt[5:], 3), ask(1, prompt, 9)]
        changed()
        idled = both.statistics()[1]["idle_steps"]
        outputs.append(ask(0, prompt[9:], 30))
        assert both.statistics()[1]["idle_steps"] - idled >= 30
        assert changed() == [True, False]
        outputs.append(ask(1, prompt, 9))
    assert outputs[-1].num_cached_tokens
    assert reference.worst_error(outputs) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_modelslim_w8a8(tiny, name, tmp_path):
    path, reference = tiny(name)
    copy = modelslim_copy(path, tmp_path)
    with engine(copy, enforce_eager=True, **CHUNKED) as llm:
        assert typical_error(partial(generate, llm), reference) < NOISE
        errors = layer_errors(llm, copy)
        assert {"int8_linear", "int8_grouped_linear"} <= set(statistics(llm)["kernels"])
    assert len(errors) > 30
    assert max(errors.values()) < 1e-5, errors


def test_waking_up_restores_the_bundled_caches(tiny):
    path, reference = tiny(V4)
    params = SamplingParams(max_tokens=9, ignore_eos=True, logprobs=3, seed=0)
    with engine(path, enable_sleep_mode=True, **CHUNKED) as llm:
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            if level == 2:
                llm.collective_rpc("reload_weights")
            outputs = generate(llm, [random_prompt(90, 256, level)], params)
            assert reference.worst_error(outputs) < TOLERANCE
