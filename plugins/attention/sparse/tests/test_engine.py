"""DeepSeek V3.2 against transformers, on prompts far longer than its top-k."""

import pytest
from transformers import AutoModelForCausalLM

from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.engines import portable_operations
from vllm_cairn_testkit.glm import tiny_glm
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("v32"), "deepseek_v32")


def test_it_matches_transformers(v32):
    counters = check_architecture(*v32)
    assert {"select_entries", "sparse_attention"} <= set(counters["kernels"])
    assert portable_operations(counters) == []
    assert counters["graph_replays"] > 50


def test_the_selection_changes_the_answer(v32):
    options = {"index_topk": 100, "attn_implementation": "eager"}
    dense = Reference(AutoModelForCausalLM.from_pretrained(v32[0], **options))
    prompt = random_prompt(40, 256, seed=0)
    gaps = (v32[1].logprobs(prompt) - dense.logprobs(prompt)).abs().amax(1)
    assert gaps[:11].max() < 1e-4
    assert gaps[20:].min() > 0.1


def test_glm_with_layers_that_reuse_a_selection(tmp_path):
    counters = check_architecture(*tiny_glm(tmp_path, "FSFS"))
    assert portable_operations(counters) == []
    calls = {name: by_kernel.get("cpu") for name, by_kernel in counters["kernels"].items()}
    assert calls["sparse_attention"] == 2 * calls["select_entries"]
