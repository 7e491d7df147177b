"""Prompts that hit in host memory, once the device has forgotten them."""

import functools
import os
import threading
from collections import Counter

import pytest
from vllm import SamplingParams

from vllm_cairn.ledger import Ledger
from vllm_cairn_offload import _copier, _host
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import recorded_drafting, tiny_draft, worst_logit_error
from vllm_cairn_testkit.engines import engine, generate, preemptions, refusal, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.offloading import afresh, check_loads, forget
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import CHUNKED, plain_transcript

ON_EMULATOR = os.environ.get("CAIRN_DEVICE") == "ascend-emulator"
SIZE = {"kv_offloading_size": 0.25}
EAGER = CHUNKED | SIZE | {"enforce_eager": True}
PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, seed=0)
slow, host = pytest.mark.slow, pytest.mark.host


def connector(**options):
    names = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    return {"kv_transfer_config": names | {"kv_connector_extra_config": options}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: tiny_architecture(tmp_path_factory.mktemp(name), name))


def test_a_dense_model_in_graphs(tiny_qwen3):
    expected = plain_transcript(tiny_qwen3)
    with engine(tiny_qwen3, **CHUNKED, **SIZE, **arguments_for("TP1")) as llm:
        (counters,) = check_loads(llm, expected, "offload")
        assert counters["graph_replays"]
        assert llm.reset_prefix_cache(reset_connector=True)
        assert generate(llm, [expected[-1].prompt_token_ids], PARAMS)[0].num_cached_tokens == 0


@slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v32", "deepseek_v4"])
def test_a_kind_of_cache(tiny, name):
    expected = plain_transcript(path := tiny(name)[0])
    with engine(path, **EAGER) as llm:
        check_loads(llm, expected, "offload")


@slow
def test_int8_with_its_scales(tiny_qwen3):
    prompts = [random_prompt(300, 256, seed=0)]
    with engine(tiny_qwen3, **EAGER, kv_cache_dtype="int8") as llm:
        generate(llm, prompts, PARAMS)
        (local,) = afresh(llm, prompts, PARAMS)
        (loaded,) = afresh(llm, prompts, PARAMS)
        assert statistics(llm)["offload_load_blocks"]
    assert loaded.num_cached_tokens == local.num_cached_tokens >= 256
    assert loaded.outputs[0].logprobs == local.outputs[0].logprobs


@slow
@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3_5_text", "mtp"), pytest.param("deepseek_v3", "mtp", marks=host)]
)
def test_a_drafts_cache_comes_along(tiny, tmp_path, name, kind):
    draft = tiny_draft(tmp_path, kind, *tiny(name))
    expected = plain_transcript(draft.target)
    with (
        recorded_drafting() as records,
        engine(draft.target, **EAGER, speculative_config=dict(draft.spec)) as llm,
    ):
        (counters,) = check_loads(llm, expected, "offload")
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]
    assert worst_logit_error(draft, [each for each in records if len(each[0]) > 290]) < TOLERANCE


@slow
@host
@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3_5_text", "TP2+PP2"), ("deepseek_v3", "TP2+DCP2"), ("deepseek_v32", "PCP2")],
)
def test_several_ranks(tiny, name, layout):
    expected = plain_transcript(path := tiny(name)[0])
    with engine(path, **EAGER, **arguments_for(layout, "NONE")) as llm:
        check_loads(llm, expected, "offload")


@pytest.mark.parametrize("chunk", [1, pytest.param(2, marks=slow)])
def test_a_crowd_in_little_room(tiny_windowed, monkeypatch, chunk):
    """Blocks are zeroed and reused while they wait to be saved, and both caches evict."""
    size = 32
    for name in "PIECE_BYTES", "LOADING_BYTES":
        monkeypatch.setattr(_copier, name, 1)
    monkeypatch.setattr(_copier, "SAVING_BYTES", 4 * size * 512)
    limits = {"block_size": size, "num_gpu_blocks_override": 14, "max_model_len": 6 * size}
    options = connector(cpu_bytes_to_use=28 * size * 512, blocks_per_chunk=chunk)
    prompts = [random_prompt(2 * size + 20 + 2 * n, 256, n) for n in range(7)]
    lengths = [1, 1, size, size, 1, 1, 2]
    params = [SamplingParams(max_tokens=n, ignore_eos=True, logprobs=3, seed=0) for n in lengths]
    with engine(tiny_windowed, enforce_eager=True, **limits, **options) as llm:
        outputs = generate(llm, prompts, params)
        outputs += generate(llm, prompts[::-1], params)
        outputs += generate(llm, prompts, params)
        forget(llm)
        counters = statistics(llm)
        print(preemptions(llm), {k: v for k, v in counters.items() if "offload" in k})
        assert preemptions(llm)
    assert counters["offload_load_blocks"] > 4
    assert Reference(tiny_windowed).worst_error(outputs) < TOLERANCE


@slow
@host
def test_a_block_is_saved_before_its_next_owner_zeroes_it(tiny):
    path, reference = tiny("qwen3_5_text")
    prompts = [random_prompt(270, 256, seed) for seed in range(3)]
    once = SamplingParams(max_tokens=1, logprobs=3, seed=0)
    limits = {"max_model_len": 288, "num_gpu_blocks_override": 17, "block_size": 32}
    with engine(path, enforce_eager=True, async_scheduling=False, **SIZE, **limits) as llm:
        afresh(llm, [each[:256] for each in prompts], once)  # Their last steps fill a block.
        outputs = generate(llm, prompts, once)
    assert [each.num_cached_tokens for each in outputs] == [256] * 3
    assert reference.worst_error(outputs) < TOLERANCE


def test_faults_cost_only_recomputation(tiny_qwen3, monkeypatch):
    prompt, other = (random_prompt(200, 256, seed) for seed in range(2))
    with engine(tiny_qwen3, **EAGER) as llm:
        outputs = afresh(llm, [prompt], PARAMS)
        with monkeypatch.context() as broken:
            broken.setattr(_host._Pool, "load", lambda *_: 1 / 0)
            outputs += afresh(llm, [prompt], PARAMS)
        assert statistics(llm)["offload_loads_failed"] == 1

        # What a request computed is not kept once it has failed.
        def failing(ledger, schedule, admit=Ledger.admit):
            admit(ledger, schedule)
            for arrival in schedule.arrivals:
                ledger.fail(ledger[arrival.id], "Its adapter is damaged.")

        with monkeypatch.context() as broken:
            broken.setattr(Ledger, "admit", failing)
            assert afresh(llm, [other], PARAMS)[0].outputs[0].finish_reason == "error"
        outputs += afresh(llm, [prompt, other], PARAMS)
    assert [each.num_cached_tokens > 0 for each in outputs[-2:]] == [True, False]
    assert all(each.outputs[0].finish_reason == "length" for each in outputs)
    assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE


def test_no_step_waits_for_a_copy(tiny_qwen3, monkeypatch):
    """On the emulator, a step also waits for the device only once, as it does without copies."""
    release, save = threading.Event(), _host._Pool.save
    monkeypatch.setattr(_host._Pool, "save", lambda *given: release.wait(60) and save(*given))
    prompts = [random_prompt(200, 256, seed=0)]
    with engine(tiny_qwen3, **EAGER | {"max_num_batched_tokens": 256}) as llm:
        waits = Counter()
        if ON_EMULATOR:

            class OfThisThread(Counter):
                def __setitem__(self, cause, count):
                    waits[cause] += threading.current_thread() is threading.main_thread()

            monkeypatch.setattr("vllm_cairn_ascend_emulator._streams.waits", OfThisThread())
            # Or a step would skip its wait whenever the saving thread had waited for later work.
            monkeypatch.setattr("vllm_cairn_ascend_emulator._streams.Event.query", lambda _: False)
        generate(llm, prompts, PARAMS)
        assert "offload_save_blocks" not in statistics(llm)
        release.set()
        forget(llm)
        assert generate(llm, prompts, PARAMS)[0].num_cached_tokens >= 128
    assert waits == ({"Event.synchronize": 2 * PARAMS.max_tokens} if ON_EMULATOR else {})


@host
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (connector(cpu_bytes_to_use=1 << 20, async_init=True), "unknown field `async_init`"),
        (connector(), "missing required field `cpu_bytes_to_use`"),
        (SIZE | {"kv_offloading_backend": "lmcache"}, "LMCacheMPConnector"),
        (
            SIZE | {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}},
            "would take the place of NixlConnector",
        ),
        pytest.param(connector(cpu_bytes_to_use=100), "one chunk needs", marks=slow),
        pytest.param(connector(cpu_bytes_to_use=1e15), "GiB of this host", marks=slow),
        pytest.param(connector(cpu_bytes_to_use=1e8, eviction_policy="odd"), "odd", marks=slow),
    ],
)
def test_refusals(tiny_qwen3, arguments, cause):
    assert cause in refusal(tiny_qwen3, enforce_eager=True, **arguments)
