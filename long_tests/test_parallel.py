"""Layouts of several ranks, each against the oracle in every scenario."""

import functools

import pytest

from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.reference import Reference

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(name, **config):
        if name == SMOLLM2:
            return name, Reference(name)
        return tiny_architecture(tmp_path_factory.mktemp(name), name, **config)

    return make


@pytest.mark.parametrize(
    ("name", "config", "tp", "pp"),
    [
        ("qwen3_moe", {}, 4, 1),
        ("deepseek_v2", {}, 2, 1),
        ("deepseek_v3", {}, 2, 2),
        ("mamba2", {}, 2, 1),
        ("mamba2", {"n_groups": 1}, 2, 1),
        ("qwen3_next", {}, 2, 1),
        ("qwen3_5_text", {}, 2, 1),
        ("qwen3_5_moe_text", {}, 2, 2),
        ("kimi_linear", {}, 2, 2),
        ("kimi_k3", {"mxfp4": True, "moe_intermediate_size": 64}, 2, 2),
        (SMOLLM2, {}, 3, 1),
        (SMOLLM2, {}, 1, 2),
    ],
    ids=str,
)
def test_a_layout(model, name, config, tp, pp):
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    counters = check_architecture(*model(name, **config), **layout)
    assert counters["graph_replays"] > 50
    assert counters["graph_callbacks"] >= counters["graph_replays"]  # The exchanges are such.
    assert bool(counters.get("pipeline_bytes_sent")) == (pp > 1)


@pytest.mark.parametrize("cuts", ["1,1,3", "2,2,1", "1,3,1", "0,3,2", "3,0,2", "4,1,0"])
def test_k3_cut_at_every_layer(model, monkeypatch, cuts):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", cuts)
    check_architecture(*model("kimi_k3"), pipeline_parallel_size=3, enforce_eager=cuts == "1,3,1")


def test_a_pipeline_under_synchronous_scheduling(model):
    check_architecture(*model("qwen3_5_text"), pipeline_parallel_size=2, async_scheduling=False)
