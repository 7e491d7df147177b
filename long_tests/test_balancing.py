"""Expert load balancing in each format and beside the other features, on the device in use."""

import json
import os

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

import numpy as np
import torch
from vllm.config import EPLBConfig

from vllm_cairn_testkit import quantized_checkpoints as formats
from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.balancing import GRAPHS, PARAMS, PROMPTS, balanced, follow, skew
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, engines, generate, portable_operations, statistics
from vllm_cairn_testkit.format_checks import tiny_in_groups
from vllm_cairn_testkit.gpt_oss import tiny_gpt_oss
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import check_drafts, difference

host = pytest.mark.host
DTYPE = "float16" if EMULATED else "float32"
TWO = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
FORMATS = {
    "float": None,
    "w8a8": None,
    "awq": formats.awq(),
    "ordered": formats.gptq(ordered=True),
    "w8a16": formats.compressed(bits=8, symmetric=False),
    "mxfp4": formats.mxfp4(),
    "w4a8": formats.modelslim_w4a8(),
    "w4a8 in groups": formats.compressed(int8_inputs=True),
    "fp8": formats.fp8(),
}


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Quicker, and CANN is not here.


@pytest.fixture(scope="module")
def one_choice(tmp_path_factory):
    """A token's answer is one expert's, so no sum depends on where the experts lie."""
    sizes = {"num_experts_per_tok": 1, "head_dim": 64}
    return skew(tiny_in_groups(tmp_path_factory.mktemp("one"), "qwen3_moe", **sizes), (2, 3))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Every token chooses the first two of its 16 experts, and one more."""
    path, _ = tiny_architecture(
        tmp_path_factory.mktemp("v3"), "deepseek_v3", n_group=1, topk_group=1
    )
    return skew(path, range(2))


def placements(worker):
    return [each.placement for each in worker.get_model().modules() if hasattr(each, "placement")]


def answers_by_expert(llm):
    """What each replica of each expert makes of one input, also those that no token reaches."""

    @torch.inference_mode()
    def probe(worker):
        layers = [each for each in worker.get_model().modules() if hasattr(each, "placement")]
        found = set()
        for number, layer in enumerate(layers):
            held, dtype = layer.placement.held, worker.model_config.dtype
            x = torch.arange(layer.width).sin().repeat(len(held), 1).to(dtype).to(worker.device)
            rows = layer._run(x, torch.ones(len(held), dtype=torch.int64).to(worker.device))
            found |= {(number, e, *row) for e, row in zip(held, rows.cpu().tolist(), strict=True)}
        return found

    return set().union(*llm.collective_rpc(probe))


@pytest.mark.parametrize("name", FORMATS)
def test_nothing_changes_across_a_move(one_choice, tmp_path, name):
    model, arguments = one_choice, TWO | balanced(2, window=30) | {"dtype": DTYPE}
    if FORMATS[name]:
        model = formats.quantized_copy(model, tmp_path / "model", FORMATS[name])
    if name == "w8a8":
        arguments["quantization"] = name
    if EMULATED:
        arguments["additional_config"] = {"weight_nz_mode": 2}
    with engine(model, **arguments) as llm:
        answers = answers_by_expert(llm)
        course = follow(llm, ranks=2)
        assert answers_by_expert(llm) == answers
        assert len(answers) == 16
    assert course.before > 1.4
    assert course.after < 1.2
    print("largest difference:", gap := max(difference(x, course.rounds[0]) for x in course.rounds))
    # The emulator sums floats with the host's BLAS, whose order may depend on an expert's rows.
    assert gap <= (0.03 if EMULATED else 0)
    assert not [each for each in portable_operations(course.counters) if "grouped" in each]
    assert not EMULATED or course.counters["graph_callbacks"] == 0


@pytest.mark.skipif(not EMULATED, reason="the CPU has nothing to wait for")
def test_counting_adds_no_wait_to_a_step(one_choice):
    def waits(worker):
        return sum(vllm_cairn_ascend_emulator.counters()["waits"].values())

    with engine(one_choice, **(TWO | balanced(2)), dtype=DTYPE) as llm:
        before = llm.collective_rpc(waits)[0]
        generate(llm, PROMPTS, PARAMS)
        assert llm.collective_rpc(waits)[0] - before == 12  # For each step's tokens.
        assert llm.collective_rpc(lambda worker: int(placements(worker)[0].loads.sum()))[0] == 200


def test_two_engines(tmp_path, monkeypatch):
    """An A3 reaches the replicas by MC2."""
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", "a3")
    sizes = {"num_experts_per_tok": 1, "head_dim": 64, "hidden_size": 1024}
    model = skew(tiny_architecture(tmp_path, "qwen3_moe", **sizes)[0], (2, 3))
    arguments = balanced(2, window=64) | {"dtype": DTYPE, "quantization": "w8a8"}
    with engines(model, **arguments, data_parallel_size=2) as both:
        course = follow(both, ranks=2)
    assert course.before > 1.4
    assert course.after < 1.2
    assert all(difference(outputs, course.rounds[0]) < TOLERANCE for outputs in course.rounds)
    assert not EMULATED or course.counters["kernels"]["exchange_on_device"]["ascend"] > 0


@host
def test_replicas_share_out_what_one_of_four_ranks_could_not_bear(deepseek):
    reference = Reference(deepseek)
    arguments = arguments_for("DP2+TP2+SP") | balanced(8, window=64)
    arguments["eplb_config"] = EPLBConfig(**arguments["eplb_config"], use_async=False)
    with engines(deepseek, **arguments) as both:
        course = follow(both, ranks=4)
    # Without replicas, the rank of a hot expert has at least 4/3 of the mean.
    assert course.before > 1.4
    assert course.after < 1.2
    assert all(difference(outputs, course.rounds[0]) < 1e-4 for outputs in course.rounds)
    assert reference.worst_error(course.rounds[-1]) < TOLERANCE


def restless(**others):
    """vllm-ascend's keys, for a move every few steps."""
    steps = {"expert_heat_collection_interval": 5, "algorithm_execution_interval": 1}
    return {"eplb_config": {"dynamic_eplb": True, "num_redundant_experts": 2, **steps, **others}}


@host
def test_a_pipeline_with_a_draft_records_a_map_from_which_others_start(deepseek, tmp_path):
    reference, record = Reference(deepseek), tmp_path / "map.json"
    draft = tiny_draft(tmp_path / "mtp", "mtp", deepseek, reference)
    arguments = arguments_for("PP2+TP2+EP")
    arguments["additional_config"] = restless(expert_map_record_path=str(record))
    counters = check_drafts(draft.target, draft.spec, **arguments)
    assert counters["experts_moved"] > 0
    assert counters["draft_experts_moved"] > 0
    recorded = [
        [expert for device in layer["device_list"] for expert in device["device_expert"]]
        for layer in json.loads(record.read_text())["layer_list"]
    ]
    assert len(recorded) == 2
    assert (np.arange(18) % 16).tolist() not in recorded

    arguments = arguments_for("PP2+TP2+EP")
    arguments["additional_config"] = {"eplb_config": {"expert_map_path": str(record)}}
    with engine(deepseek, **arguments) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        held = llm.collective_rpc(lambda worker: [each.held for each in placements(worker)])
        assert "experts_moved" not in statistics(llm)
    assert held == [[layer[first : first + 9]] for layer in recorded for first in (0, 9)]
    assert reference.worst_error(outputs) < TOLERANCE


@host
def test_two_engines_with_a_draft(deepseek, tmp_path):
    draft = tiny_draft(tmp_path / "mtp", "mtp", deepseek, Reference(deepseek))
    arguments = arguments_for("DP2+EP") | {"additional_config": restless()}
    counters = check_drafts(draft.target, draft.spec, **arguments)
    assert min(counters["experts_moved"], counters["draft_experts_moved"]) > 0


@host
@pytest.mark.parametrize(("name", "layout"), [("gpt_oss", "TP2+A2A"), ("deepseek_v4", "PCP2")])
def test_moves_among_chunks_prefix_hits_and_preemptions(tmp_path, name, layout):
    made = tiny_gpt_oss(tmp_path) if name == "gpt_oss" else tiny_architecture(tmp_path, name)
    arguments = arguments_for(f"{layout}+EP")
    arguments["additional_config"] |= restless()
    assert check_architecture(*made, **arguments)["experts_moved"] > 0


def test_sleeping_and_reloading(one_choice):
    arguments = TWO | {"dtype": DTYPE, "quantization": "w8a8", "compilation_config": dict(GRAPHS)}
    arguments |= {"additional_config": restless(load_collection_phase="decode")}
    with engine(
        one_choice, **arguments, enable_sleep_mode=True, enable_prefix_caching=False
    ) as llm:
        first = generate(llm, PROMPTS, PARAMS)
        assert 0 < statistics(llm)["counted_choices"] <= 2 * 11 * len(PROMPTS)
        for levels in [1], [2, 1]:  # Level 2 loads anew, so the experts must move again.
            for level in levels:
                llm.sleep(level)
                llm.wake_up()
            assert (statistics(llm)["experts_moved"] == 0) == (2 in levels)
            assert difference(generate(llm, PROMPTS, PARAMS), first) == 0
        assert statistics(llm)["experts_moved"] > 0


@host
@pytest.mark.skipif(not hasattr(EPLBConfig, "initial_placement"), reason="it came with vLLM 0.36")
def test_a_plan_in_vllms_format(one_choice, tmp_path):
    plan = [[7, 6, 5, 4, 0, 3, 2, 1, 0, 7], [0, 2, 4, 6, 6, 1, 3, 5, 7, 2]]
    np.savez(file := tmp_path / "plan.npz", phys2log=plan, layer_ids=[0, 1], world_size=2)
    config = {"initial_placement": str(file), "rebalance": False}
    with engine(one_choice, **TWO, enable_eplb=True, eplb_config=config) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        held = llm.collective_rpc(lambda worker: [each.held for each in placements(worker)])
        assert "experts_moved" not in statistics(llm)
    assert held[1] == [layer[5:] for layer in plan]
    assert Reference(one_choice).worst_error(outputs) < TOLERANCE
