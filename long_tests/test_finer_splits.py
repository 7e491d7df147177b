"""vllm-ascend's options for splitting single layers in other ways, on the device in use."""

import os

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

from vllm import SamplingParams

from vllm_cairn_sparse import runs
from vllm_cairn_testkit import quantized_checkpoints as formats
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.dequantizing import dequantized_copy
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, engines, generate, refusal, statistics
from vllm_cairn_testkit.format_checks import errors_by_layer, tiny_in_groups
from vllm_cairn_testkit.glm import tiny_glm
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import checked_engine

host = pytest.mark.host
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, seed=0)
PROMPTS = [random_prompt(length, 256, length) for length in (3, 18, 40, 131)]
CHUNKS = {"max_num_batched_tokens": 67, "tokenizer_mode": "hf"}
HEAD = {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Quicker, and CANN is not here.


def with_options(layout, **options):
    arguments = arguments_for(layout)
    arguments["additional_config"] |= options
    return arguments


@pytest.fixture
def most_queries(monkeypatch):
    """For `collective_rpc`: the most tokens for which a rank has selected, and attended."""
    select, attend = runs.select_entries, runs.sparse_attention
    monkeypatch.setattr(runs, "seen", seen := ([], []), raising=False)
    monkeypatch.setattr(runs, "select_entries", lambda *a: seen[0].append(len(a[0])) or select(*a))
    monkeypatch.setattr(
        runs, "sparse_attention", lambda *a: seen[1].append(len(a[3])) or attend(*a)
    )
    return lambda worker: [max(each) for each in runs.seen]


@pytest.mark.parametrize(
    ("name", "layout", "attending"),
    [
        pytest.param("glm", "TP2+SP", 34, marks=host),
        ("deepseek_v4", "TP2", 34),
        pytest.param("deepseek_v41", "TP2", 34, marks=host),
        # There a rank reads half of each token's entries.
        pytest.param("deepseek_v32", "TP2+DCP2", 67, marks=host),
    ],
)
def test_sparse_attention_by_tokens(tmp_path, most_queries, name, layout, attending):
    path, reference = tiny_glm(tmp_path) if name == "glm" else tiny_architecture(tmp_path, name)
    with engine(path, **CHUNKS, **with_options(layout, enable_dsa_cp=True)) as llm:
        # The second round is one step in a graph, with padding.
        outputs = generate(llm, PROMPTS, PARAMS) + generate(llm, [[5] * 19], PARAMS)
        assert llm.collective_rpc(most_queries) == [[34, attending]] * 2
    assert reference.worst_error(outputs) < TOLERANCE


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_each_split_call_gives_what_a_whole_one_does(tmp_path, monkeypatch, cache):
    """At the widths of the device's kernels."""
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64}
    sizes |= {"v_head_dim": 128, "index_head_dim": 128, "index_topk": 40, "num_hidden_layers": 2}
    path, _ = tiny_architecture(tmp_path, "deepseek_v32", **sizes)
    monkeypatch.setattr(runs, "gaps", [], raising=False)

    def compare(name, whole, cache_of, place, order=lambda x: x):
        split = getattr(runs, name)

        def both(*arguments):
            split(*arguments)
            out, index = arguments[place], cache_of(arguments).index
            if index.of_run(len(out)) and index.view.rows[-1].request:
                whole(*arguments[:place], expected := out.clone(), *arguments[place + 1 :])
                ours, theirs = order(out.cpu()), order(expected.cpu())
                runs.gaps.append(float((ours - theirs).abs().max() / theirs.abs().max()))

        monkeypatch.setattr(runs, name, both)

    compare("select", runs.select_entries, lambda a: a[2], 4, lambda x: x.sort().values)
    compare("attend", runs.sparse_attention, lambda a: a[0][0].cache, 5)
    common = CHUNKS | {"kv_cache_dtype": cache, "dtype": "float16" if EMULATED else "float32"}
    options = {"additional_config": {"enable_dsa_cp": True}, "tensor_parallel_size": 2}
    with engine(path, **common, **options, enforce_eager=True) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        gaps = [gap for own in llm.collective_rpc(lambda worker: runs.gaps) for gap in own]
        kernels = statistics(llm)["kernels"]
    print("largest difference:", max(gaps))
    assert len(gaps) >= 24
    assert all(gap < TOLERANCE for gap in gaps)
    used = [calls for name, calls in kernels.items() if "select_" in name or "sparse_" in name]
    assert len(used) == 2
    assert not any("portable" in calls for calls in used)
    if EMULATED and cache == "int8":
        # Its sums do not depend on the heads. Where a last bit does, int8 lets a selection tip.
        with engine(path, **common, tensor_parallel_size=2, enforce_eager=True) as llm:
            whole = generate(llm, PROMPTS, PARAMS)
        assert [o.outputs[0].logprobs for o in outputs] == [o.outputs[0].logprobs for o in whole]


def test_whole_shared_experts_take_a_shard_of_the_tokens(tmp_path):
    every = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    floats = tiny_in_groups(tmp_path / "floats", "deepseek_v3", **every)
    path = formats.quantized_copy(floats, tmp_path / "awq", formats.awq())

    def shares(worker):
        shared = worker.get_model().model.layers[1].mlp.shared_experts
        widths = shared.gate_up_proj.output_size_per_partition, shared.down_proj.tp_size
        return *widths, type(shared.down_proj.quant_method).__name__

    with engine(path, **CHUNKS, **with_options("TP2+EP", enable_shared_expert_dp=True)) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        assert llm.collective_rpc(shares) == [(128, 1, "MatrixLinear")] * 2  # With no exchange.
        assert 0 < statistics(llm)["tokens_here"] < statistics(llm)["sharded_tokens"]
    assert Reference(dequantized_copy(path, tmp_path / "plain")).worst_error(outputs) < TOLERANCE


@host
def test_whole_shared_experts_in_w8a8(tmp_path):
    floats = tiny_in_groups(tmp_path / "floats", "deepseek_v3")
    path = formats.quantized_copy(floats, tmp_path / "int8", formats.modelslim_int8("W8A8_DYNAMIC"))
    options = {"tensor_parallel_size": 2, "additional_config": {"enable_shared_expert_dp": True}}
    errors = errors_by_layer(path, **options)
    assert any("shared_experts" in name for name in errors)
    assert max(errors.values()) < 1e-5


def check_one_engine_alone(both, reference, tolerance):
    """The other one is idle, and serves its logits, those of the prompt too."""
    before = both.statistics()
    params = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=0, seed=0)
    alone, text = both.run(both.ask(1, PROMPTS[3], params)), PROMPTS[3]
    after = both.statistics()
    assert reference.worst_error([alone]) < tolerance
    scored = zip(reference.logprobs(text), text[1:], alone.prompt_logprobs[1:], strict=False)
    assert max(abs(row[token] - own[token].logprob) for row, token, own in scored) < tolerance
    assert after[0]["head_rounds"] == before[0]["head_rounds"]
    assert after[0]["head_rounds_served"] - before[0]["head_rounds_served"] >= 6


@host
@pytest.mark.parametrize("kind", ["mtp", "eagle"])  # Only one of them runs while an engine is idle.
def test_engines_split_the_head_that_a_draft_borrows(tmp_path, kind):
    target, reference = tiny_architecture(tmp_path / "target", "deepseek_v3")
    draft = tiny_draft(tmp_path / "draft", kind, target, reference)
    arguments = with_options("DP2+EP", **HEAD) | {"speculative_config": dict(draft.spec)}
    with checked_engine(draft.target, **arguments) as both:
        check_one_engine_alone(both, reference, TOLERANCE)
        assert all(each["drafts_accepted"] for each in both.statistics())


def test_engines_split_the_head(tmp_path):
    every = {"num_experts": 4, "num_experts_per_tok": 4, "head_dim": 64}
    path, reference = tiny_architecture(tmp_path, "qwen3_moe", **every)
    dtype, tolerance = ("float16", 0.06) if EMULATED else ("float32", TOLERANCE)
    arguments = with_options("DP2", **HEAD) | CHUNKS | {"dtype": dtype, "async_scheduling": True}
    with engines(path, **arguments) as both:
        assert reference.worst_error(both.generate(PROMPTS, [PARAMS] * 4)) < tolerance
        check_one_engine_alone(both, reference, tolerance)


@host
def test_what_cannot_work_is_refused(tmp_path):
    path, _ = tiny_architecture(tmp_path, "qwen3_moe")
    options = with_options("TP2", enable_shared_expert_dp=True)
    assert "without enable_shared_expert_dp" in refusal(path, **options, enable_lora=True)
    with (
        pytest.raises(RuntimeError, match="does not divide the 3 engines"),
        engines(path, **with_options("DP3+EP", **HEAD)),
    ):
        pass
