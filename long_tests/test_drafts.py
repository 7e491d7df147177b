"""Drafts beside the other features. Each engine must give the plain engine's answers."""

import functools
from collections import Counter
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import (
    check_draft_model,
    recorded_drafting,
    tiny_draft,
    worst_logit_error,
)
from vllm_cairn_testkit.engines import engine, generate, preemptions, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference, fit_of
from vllm_cairn_testkit.scenarios import CRAMPED, random_prompt
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.transcripts import (
    check_drafts,
    checked_engine,
    difference,
)
from vllm_cairn_verify.drafts import Round

SMALL = {"tokenizer_mode": "hf"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_qwen3):
    @functools.cache
    def make(name):
        if name == "qwen3":
            return tiny_qwen3, Reference(tiny_qwen3)
        return tiny_architecture(tmp_path_factory.mktemp(name), name)

    return make


@pytest.fixture(scope="module")
def draft(tmp_path_factory, model):
    @functools.cache
    def make(name, kind):
        drafts = 7 if name == "kimi_k3" else 3
        return tiny_draft(tmp_path_factory.mktemp(kind), kind, *model(name), drafts)

    return make


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("deepseek_v3", "mtp"),
        ("qwen3_5_text", "mtp"),
        ("qwen3_5_moe_text", "mtp"),
        ("kimi_k3", "dspark"),
        ("kimi_k3", "dspark_mla"),
    ],
)
def test_the_draft_logits_of_each_family(draft, name, kind):
    counters = check_draft_model(draft(name, kind), **arguments_for("TP1", "FULL_DECODE_ONLY"))
    assert counters["draft_graph_replays"] > 20


LAYOUTS = [
    ("kimi_k3", "dspark", "PP3+TP2+SP+EP", {}),
    ("kimi_k3", "dspark_mla", "PP2+PCP2+DCP2", {"enable_adaptive_verification": True}),
    ("deepseek_v3", "mtp", "PCP2+EP", {"method": "deepseek_mtp"}),
    ("deepseek_v3", "mtp", "TP2+DCP2+SP", {}),
    ("deepseek_v3", "mtp", "DP2+EP", {}),
    ("qwen3", "eagle3", "PP2", {"enforce_eager": True}),
    ("qwen3", "draft_model", "PP2+TP2", {}),
    ("qwen3_5_text", "mtp", "PP2", {}),
    ("qwen3", "draft_model", "TP2+PCP2", {"draft_sample_method": "probabilistic"}),
]


@pytest.mark.parametrize(
    ("name", "kind", "layout", "fields"), LAYOUTS, ids=["-".join(each[:3]) for each in LAYOUTS]
)
def test_a_layout(draft, name, kind, layout, fields):
    tiny, arguments = draft(name, kind), arguments_for(layout, "FULL_DECODE_ONLY")
    counters = check_drafts(tiny.target, tiny.spec | fields, **arguments, async_scheduling=True)
    assert counters["graph_replays"] > 15
    assert (counters.get("draft_graph_replays", 0) > 15) != ("enforce_eager" in fields)
    assert bool(counters.get("draft_split_tokens")) == ("PCP" in layout)
    assert (counters.get("draft_idle_steps", 0) > 10) == ("DP2" in layout)


def test_a_draft_model_in_a_pipeline_has_all_its_layers(draft, monkeypatch):
    """The text is right with any draft, so its logits are compared, and then with a fault."""
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    tiny = draft("qwen3", "draft_model")

    def take_records(_):
        taken, Round.records[:] = [*Round.records], []
        return [(text, drafts, [row.tolist() for row in rows]) for text, drafts, rows in taken]

    def skip_the_first_stages_layer(worker):
        if drafter := worker._state.parts.drafter:
            drafter._workshop._module.model.layers[0].forward = lambda _, x, __: (x, 0 * x)

    def error(llm):
        prompts = [random_prompt(length, 256, length) for length in (5, 70)]
        generate(llm, prompts, SamplingParams(max_tokens=8, ignore_eos=True, temperature=0))
        taken = llm.collective_rpc(take_records)[-1]
        return worst_logit_error(tiny, [(*x[:2], [*torch.tensor(x[2])]) for x in taken])

    options = {"enforce_eager": True, "enable_prefix_caching": False, "max_num_batched_tokens": 48}
    with (
        recorded_drafting() as records,  # The ranks are forks, so each has its own.
        mock.patch.object(Round, "records", records, create=True),
        engine(
            tiny.target, speculative_config=tiny.spec, pipeline_parallel_size=2, **options
        ) as llm,
    ):
        assert error(llm) < TOLERANCE
        llm.collective_rpc(skip_the_first_stages_layer)
        assert error(llm) > 10 * TOLERANCE


def test_split_prompts_without_chunks(draft):
    tiny = draft("deepseek_v3", "mtp")
    whole = {"enable_chunked_prefill": False, "max_num_batched_tokens": 512}
    counters = check_drafts(tiny.target, tiny.spec, **arguments_for("PCP2"), **whole)
    assert counters["draft_split_tokens"] > 300


@pytest.mark.parametrize("concurrency", [8, 64])
def test_128_requests_in_a_pipeline(draft, concurrency):
    tiny = draft("qwen3_5_text", "mtp")
    # The prompts that the draft was trained on, and as many others.
    prompts = [random_prompt(n, 256, n) for n in [1, 2, 17, 23, 38, 3, 9, 12, 30, 45] * 13][:128]
    params = [
        SamplingParams(
            max_tokens=6 + n % 9, ignore_eos=True, logprobs=1, seed=n, temperature=n % 3 // 2
        )
        for n in range(128)
    ]
    with engine(tiny.target, **SMALL, max_num_seqs=64, enforce_eager=True) as llm:
        expected = generate(llm, prompts, params)
    arguments = arguments_for("PP2+TP2") | {"max_num_seqs": concurrency}
    spec = tiny.spec | {"method": "qwen3_5_mtp"}
    with engine(tiny.target, **SMALL, **arguments, speculative_config=spec) as llm:
        outputs = generate(llm, prompts, params)
        counters = llm.collective_rpc("cairn_statistics")[-1]
    assert difference(outputs, expected) < TOLERANCE
    assert 100 < counters["drafts_accepted"] < counters["drafts_verified"]


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize(
    ("name", "layout", "asynchronous", "cached"),
    [
        ("qwen3_5_text", "PP2", True, True),
        ("qwen3_5_text", "PP2", False, True),
        ("kimi_k3", "TP1", True, False),
        ("mamba2", "TP1", True, True),
    ],
)
def test_states_through_preemption_aborts_grammars_and_the_end_of_the_context(
    model, name, layout, asynchronous, cached
):
    """The script also makes steps without drafts follow steps with them."""
    path, reference = model(name)
    prompts = [random_prompt(20 + n, 256, n) for n in range(6)]
    kinds = [{"max_tokens": 50, "ignore_eos": True}] * 4 + [
        {"max_tokens": None, "ignore_eos": True}
    ]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 5, "maxItems": 5}
    kinds.append({"max_tokens": 50, "structured_outputs": StructuredOutputsParams(json=schema)})
    params = [SamplingParams(logprobs=1, seed=0, **kind) for kind in kinds]
    arguments = CRAMPED | SMALL | {"enable_prefix_caching": cached}
    with engine(path, **arguments, enforce_eager=True) as llm:
        expected = generate(llm, prompts, params)
    arguments |= arguments_for(layout) | {"async_scheduling": asynchronous}
    arguments["num_gpu_blocks_override"] = 16 if name == "mamba2" else 48

    with engine(path, **arguments, speculative_config=script(expected, 4)) as llm:
        core = llm.llm_engine
        names = [
            core.add_request(f"a{n}", {"prompt_token_ids": prompts[n]}, params[n]) for n in range(2)
        ]
        for _ in range(8):
            core.step()
        core.abort_request(names, internal=True)
        outputs = generate(llm, prompts, params)
        assert preemptions(llm) > 0
        # This state was kept in the middle of a step's drafts, if any was kept.
        longest = [*prompts[4], *outputs[4].outputs[0].token_ids][:150]
        (hit,) = generate(llm, [longest], params[0])
        counters = llm.collective_rpc("cairn_statistics")[-1]
    assert difference(outputs, expected) < TOLERANCE
    assert (hit.num_cached_tokens > 100) == cached
    assert reference.worst_error([hit]) < TOLERANCE
    assert 100 < counters["drafts_accepted"] < counters["drafts_verified"]


def test_sampled_drafts_keep_the_targets_distribution(draft, model):
    tiny, (_, reference) = draft("qwen3", "dspark"), model("qwen3")
    prompt, count = random_prompt(17, 256, 17), 3000
    params = [SamplingParams(max_tokens=3, ignore_eos=True, seed=n, top_k=4) for n in range(count)]
    spec = tiny.spec | {"draft_sample_method": "probabilistic"}
    with engine(tiny.target, speculative_config=spec, max_num_seqs=64, enforce_eager=True) as llm:
        texts = [tuple(o.outputs[0].token_ids) for o in generate(llm, [prompt] * count, params)]
        counters = statistics(llm)

    chances = {(): 1.0}
    for _ in range(3):
        tops = {text: reference.logits([*prompt, *text])[-1].topk(4) for text in chances}
        chances = {
            (*text, token): chances[text] * share
            for text, top in tops.items()
            for token, share in zip(
                top.indices.tolist(), top.values.softmax(0).tolist(), strict=True
            )
        }
    numbers = {text: number for number, text in enumerate(chances)}
    samples = torch.tensor([numbers[text] for text in texts])
    print(
        "p-value:",
        fit := fit_of(samples, torch.tensor(list(chances.values()))),
        counters["drafts_accepted"],
    )
    assert fit > 0.001
    assert len(Counter(texts)) > 30
    assert 100 < counters["drafts_accepted"] < counters["drafts_verified"]


def test_a_schedule_of_depths_by_batch_size(draft):
    tiny = draft("qwen3", "dspark")
    spec = tiny.spec | {"num_speculative_tokens_per_batch_size": [(1, 2, 1), (3, 8, 0)]}
    with checked_engine(tiny.target, speculative_config=spec) as llm:
        verified = []
        for requests in 1, 4:
            before = statistics(llm)["drafts_verified"]
            generate(llm, [[5]] * requests, SamplingParams(max_tokens=2, temperature=0))
            verified.append(statistics(llm)["drafts_verified"] - before)
    assert verified == [1, 0]


def test_a_draft_with_a_shorter_context_than_the_model(draft):
    tiny = draft("qwen3", "eagle3")
    with checked_engine(tiny.target, speculative_config=tiny.spec | {"max_model_len": 60}) as llm:
        before = statistics(llm)["drafts_verified"]
        (output,) = generate(llm, [[5] * 70], SamplingParams(max_tokens=9, ignore_eos=True))
        assert statistics(llm)["drafts_verified"] == before > 0
    assert len(output.outputs[0].token_ids) == 9


TAPPING = """
    import torch
    from vllm_cairn.drafting import Drafter, Drafts, Taps

    class Tapping(Drafter):
        @classmethod
        def taps(cls, settings):
            options = settings.vllm_config.speculative_config.speculator_options
            return Taps(tuple(range(options["depth"] + 1)), options["materialized"])

        def __init__(self, workshop):
            pass

        def draft(self, advances, features, depth):
            self.seen = features.clone()
            return Drafts([0] * len(advances))

    @hookimpl
    def cairn_drafters():
        return {"scripted": f"{__name__}:Tapping"}
"""
# Between them, these cut K3's five layers everywhere, and leave each stage empty.
CUTS = {"1,1,3": "", "3,1,1": "+TP2+SP", "0,2,3": "+TP2+SP", "4,0,1": "", "3,2,0": "", "0,4,1": ""}
TAPS = [
    ("kimi_k3", cut, f"PP3{more}", kind) for cut, more in CUTS.items() for kind in (False, True)
]


@pytest.mark.parametrize(
    ("name", "cuts", "layout", "materialized"),
    [
        *TAPS,
        ("qwen3_5_text", "1,3", "PP2+TP2+SP", False),
        ("deepseek_v3", "2,1", "PP2+PCP2", False),
    ],
)
def test_taps(model, install_drafter, monkeypatch, name, cuts, layout, materialized):
    path, reference = model(name)
    prompt = random_prompt(21, 256, 0)
    *expected, _ = reference.taps(prompt, materialized)
    install_drafter(TAPPING)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", cuts)
    options = {"depth": len(expected) - 1, "materialized": materialized}
    spec = script([], 1) | {"speculator_options": options}
    arguments = arguments_for(layout)
    arguments["compilation_config"]["decode_cudagraph_capture_request_sizes"] = [1]
    with engine(path, **SMALL, **arguments, speculative_config=spec) as llm:
        generate(llm, [prompt], SamplingParams(max_tokens=1))
        seen = llm.collective_rpc(
            lambda w: w._state.parts.drafter and w._state.parts.drafter.seen.tolist()
        )[-1]
    torch.testing.assert_close(torch.tensor(seen), torch.cat(expected, 1), atol=1e-3, rtol=1e-3)
