"""Balancing on real ranks."""

import json

import pytest
import torch

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.balancing import PARAMS, PROMPTS, balanced, follow, skew
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import difference

TWO = {"tensor_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skewed")
    path, _ = tiny_architecture(folder, "qwen3_moe", num_experts=16, num_experts_per_tok=2)
    return skew(path, range(2, 6))


def demand(worker):
    """How often each expert of each layer has been counted on this rank."""
    modules = worker.get_model().modules()
    placements = [each.placement for each in modules if hasattr(each, "placement")]
    return [torch.tensor(each.layout).bincount(each.loads).tolist() for each in placements]


def test_the_load_evens_out_and_the_tokens_stay(model, tmp_path):
    reference, record = Reference(model), tmp_path / "maps" / "recorded.json"
    options = {"eplb_config": {"expert_map_record_path": str(record)}}
    with engine(model, **(TWO | balanced(2)), additional_config=options) as llm:
        first = generate(llm, PROMPTS, PARAMS)
        counted = torch.tensor(llm.collective_rpc(demand)).sum(0)
        course = follow(llm, ranks=2)
        held = llm.collective_rpc(
            lambda worker: (
                worker.get_model().model.layers[1].mlp.experts.routed_experts.placement.held
            )
        )
    assert course.before > 1.4
    assert course.after < 1.2
    assert all(difference(outputs, first) < 1e-4 for outputs in course.rounds)
    assert reference.worst_error(course.rounds[-1]) < TOLERANCE

    # Neither the padding of graphs nor the warm-up is counted, and no token twice.
    expected = torch.zeros_like(counted)
    for output in first:
        text = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]])
        routers = reference.module.model(text, output_router_logits=True).router_logits
        expected += torch.stack(
            [x.topk(2).indices.flatten().bincount(minlength=16) for x in routers]
        )
    assert counted.tolist() == expected.tolist()

    devices = json.loads(record.read_text())["layer_list"][1]["device_list"]
    assert [device["device_expert"] for device in devices] == held


@pytest.mark.parametrize(
    ("given", "arguments", "message"),
    [
        ({"dynamic_eplb": True}, {}, "Give --enable-expert-parallel and several ranks"),
        ({"dynamic_eplb": True, "num_redundant_experts": 3}, TWO, "nearest that works is 4"),
        ({"dynamic_eplb": True, "num_redundant_experts": 18}, TWO, "nearest that works is 16"),
        ({"dynamic_eplb": True}, TWO | {"enable_lora": True}, "would not follow the experts"),
        ({"expert_map_path": "absent.json"}, TWO, "absent.json cannot be used: no such file"),
        ({"expert_map_record_path": "."}, TWO, "where no file can be written"),
        ({"dynamic_eplb": True, "expert_heat_collection_interval": 0}, TWO, "must be >= 1"),
        ({}, TWO | {"enable_eplb": True, "eplb_config": {"policy": "best"}}, "Choose 'default'"),
    ],
)
def test_what_cannot_work_is_refused(model, given, arguments, message):
    assert message in refusal(model, additional_config={"eplb_config": given}, **arguments)
