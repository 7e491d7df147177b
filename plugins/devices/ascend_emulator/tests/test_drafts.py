"""Drafts on emulated cards."""

import functools
from collections import Counter

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, engines, generate, portable_operations, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import CHUNKED

# The draft is trained on the greedy answers to the first three.
PROMPTS = [random_prompt(length, 256, length) for length in (17, 23, 38, 1, 140)]
GREEDY = SamplingParams(max_tokens=11, ignore_eos=True, logprobs=3, temperature=0)
SEEDED = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, seed=0)
PARAMS = [GREEDY] * 3 + [SEEDED] * 2


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def make(name, kind):
        path, reference = tiny_architecture(tmp_path_factory.mktemp(name), name)
        drafts = 7 if name == "kimi_k3" else 3
        return tiny_draft(tmp_path_factory.mktemp(kind), kind, path, reference, drafts), reference

    return make


def serving(layout):
    arguments = CHUNKED | arguments_for(layout, "FULL_DECODE_ONLY") | {"async_scheduling": True}
    arguments["compilation_config"]["decode_cudagraph_capture_request_sizes"] = [4]
    return arguments | {"max_num_seqs": 4, "kv_cache_memory_bytes": 32 << 20}


def greedy_tokens_are_the_references(reference, outputs):
    texts = [([*o.prompt_token_ids], [*o.outputs[0].token_ids]) for o in outputs]
    return all(reference.logits(p + t)[len(p) - 1 : -1].argmax(1).tolist() == t for p, t in texts)


@pytest.mark.parametrize(
    ("name", "kind", "layout"),
    [
        ("kimi_k3", "dspark", "PP3+TP2+SP+EP"),
        ("qwen3_5_text", "mtp", "PP2+TP2"),
        ("qwen3_moe", "draft_model", "PP2"),
        ("deepseek_v3", "mtp", "PCP2"),
        ("deepseek_v3", "mtp", "PCP2 unchunked"),
        ("deepseek_v3", "mtp", "TP2+DCP2"),
    ],
)
def test_a_layout_in_fp32(trained, name, kind, layout):
    draft, reference = trained(name, kind)
    layout, _, unchunked = layout.partition(" ")
    arguments = serving(layout)
    if unchunked:
        arguments |= {"enable_chunked_prefill": False, "max_num_batched_tokens": 400}
    with engine(draft.target, **arguments, speculative_config=dict(draft.spec)) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        if "DCP" not in layout:  # Its blocks are longer than the prompt.
            outputs += generate(llm, [[*PROMPTS[-1], 5]], SEEDED)
            assert outputs[-1].num_cached_tokens == 128
        counted = llm.collective_rpc("cairn_statistics")[-1]
    assert reference.worst_error(outputs) < TOLERANCE
    assert greedy_tokens_are_the_references(reference, outputs[:3])
    assert 0 < counted["drafts_accepted"] < counted["drafts_verified"]
    assert min(counted["graph_replays"], counted["draft_graph_replays"]) > 3


@pytest.mark.parametrize("concurrency", [8, 64])
def test_128_requests_in_a_pipeline(trained, concurrency):
    draft, reference = trained("qwen3_5_text", "mtp")
    prompts = [random_prompt(n, 256, n) for n in [17, 23, 38, 1, 2, 3, 9, 12] * 16]
    params = [
        SamplingParams(max_tokens=4 + n % 5, ignore_eos=True, logprobs=1, temperature=0)
        for n in range(128)
    ]
    arguments = serving("PP2+TP2") | {"max_num_seqs": concurrency, "kv_cache_memory_bytes": 1 << 29}
    arguments["compilation_config"]["decode_cudagraph_capture_request_sizes"] = [4, concurrency]
    arguments["max_num_batched_tokens"] = 4 * concurrency + 35
    with engine(draft.target, **arguments, speculative_config=dict(draft.spec)) as llm:
        outputs = generate(llm, prompts, params)
        counted = llm.collective_rpc("cairn_statistics")[-1]
    assert reference.worst_error(outputs) < TOLERANCE
    assert greedy_tokens_are_the_references(reference, outputs)
    assert 100 < counted["drafts_accepted"] < counted["drafts_verified"]


def test_two_engines_of_which_one_is_idle(trained):
    draft, reference = trained("deepseek_v3", "mtp")
    with engines(draft.target, **serving("DP2+EP"), speculative_config=dict(draft.spec)) as both:
        outputs = both.generate(PROMPTS[:1], [GREEDY])
        busy, idle = both.statistics()
    assert reference.worst_error(outputs) < TOLERANCE
    assert busy["drafts_accepted"] > 0
    assert idle["draft_idle_steps"] > 5


@pytest.mark.parametrize("kind", ["dspark", "eagle3"])
def test_a_step_is_all_in_graphs_and_waits_once(tmp_path, wide_heads, kind):
    reference = Reference(wide_heads)
    draft = tiny_draft(tmp_path, kind, wide_heads, reference)
    with engine(
        wide_heads, **serving("TP1"), dtype="float16", speculative_config=draft.spec
    ) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        core = llm.llm_engine
        core.add_request(
            "0", {"prompt_token_ids": [1, 2]}, SamplingParams(max_tokens=40, ignore_eos=True)
        )
        for _ in range(3):
            core.step()
        before = Counter(counters()["waits"])
        assert all(core.step() for _ in range(4))
        assert Counter(counters()["waits"]) - before == {"Event.synchronize": 4}
        counted = statistics(llm)
    assert reference.worst_error(outputs) < 0.03
    assert 0 < counted["drafts_accepted"] < counted["drafts_verified"]
    assert (counted["graph_callbacks"], counted["draft_graph_callbacks"]) == (0, 0)
    assert "paged_attention" not in portable_operations(counted)


SCHEMA = {"type": "array", "items": {"enum": ["stone", "moss"]}, "minItems": 30}
ADAPTIVE = {"enable_adaptive_verification": True}


@pytest.mark.parametrize(
    ("kind", "fields", "scheduling", "grammar", "waits", "stalls"),
    [
        ("dspark", {}, True, False, 1, 0),
        ("dspark", ADAPTIVE, True, False, 1, 0),
        ("eagle3", {}, True, False, 1, 0),
        ("eagle3", {}, False, False, 1, 0),
        ("eagle3", {}, True, True, 2, 0),  # The masks need the drafts, which need the last masks.
        ("dspark", ADAPTIVE, True, True, 2, 0),
        ("ngram", {}, False, True, 1, 1),  # The host makes these drafts.
    ],
)
def test_the_card_has_work_while_the_host_waits(
    tmp_path, wide_heads, kind, fields, scheduling, grammar, waits, stalls
):
    spec = {"method": kind, "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    if kind != "ngram":
        spec = tiny_draft(tmp_path, kind, wide_heads, Reference(wide_heads)).spec | fields
    bound = StructuredOutputsParams(json=SCHEMA) if grammar else None
    params = SamplingParams(max_tokens=40, min_tokens=40, temperature=0, structured_outputs=bound)
    with engine(wide_heads, **serving("TP1")) as llm:
        (expected,) = generate(llm, PROMPTS[:1], params.clone())
    arguments = serving("TP1") | {"async_scheduling": scheduling, "speculative_config": spec}
    with engine(wide_heads, **arguments) as llm:
        (output,) = generate(llm, PROMPTS[:1], params.clone())
        core = llm.llm_engine
        core.add_request("0", {"prompt_token_ids": PROMPTS[0]}, params)
        while not core.step():  # The grammar is being compiled.
            assert core.has_unfinished_requests()
        core.step()
        before = counters()
        assert all(core.step() for _ in range(4))
        seen = [Counter(counters()[key]) - Counter(before[key]) for key in ("waits", "stalls")]
        assert statistics(llm)["drafts_verified"] > 0
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    assert [each.total() for each in seen] == [4 * waits, 4 * stalls]


def test_the_delta_rule_operator_keeps_a_state_for_each_draft(tmp_path, without_triton):
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128}
    path, reference = tiny_architecture(tmp_path, "qwen3_5_text", **sizes)
    spec = {"method": "suffix", "num_speculative_tokens": 3}
    arguments = serving("TP1") | {"enable_prefix_caching": False, "dtype": "bfloat16"}
    with engine(path, **arguments, speculative_config=spec) as llm:
        outputs = generate(llm, PROMPTS[:2], GREEDY) + generate(llm, PROMPTS[:2], GREEDY)
        counted = statistics(llm)
    assert reference.worst_error(outputs) < 0.25
    assert counted["drafts_accepted"] > 4
    assert (list(counted["kernels"]["recur_tokens"]), counted["graph_callbacks"]) == (["ascend"], 0)
