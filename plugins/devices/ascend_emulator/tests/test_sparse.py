"""DeepSeek V3.2, V4 and V4.1. In 16 bits a close selection can tip, so fp32 is the exact test."""

import pytest
from vllm import SamplingParams

from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.scenarios import random_prompt

INDEXER = {"index_n_heads": 64, "index_head_dim": 128}
EVERY_EXPERT = {"n_routed_experts": 4, "num_experts_per_tok": 4}
WIDE = {
    "deepseek_v32": {
        **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        **{"num_hidden_layers": 2, "n_group": 1, "topk_group": 1, "head_dim": 64, "index_topk": 40},
    },
    "deepseek_v4": {"head_dim": 128, "qk_rope_head_dim": 64, "index_topk": 16},
}
GRAPHS = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 8]}


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "deepseek_v41"])
def test_every_scenario_in_fp32(tmp_path, request, name):
    if name == "deepseek_v4":  # The interpreter is slow, and the Triton plugin has its own V4.
        request.getfixturevalue("without_triton")
    counted = check_architecture(*tiny_architecture(tmp_path, name), compilation_config=GRAPHS)
    assert counted["graph_replays"] > 50


@pytest.mark.parametrize("name", WIDE)
def test_torch_npus_operators_serve_it_with_one_wait_a_step(tmp_path, without_triton, name):
    path, reference = tiny_architecture(tmp_path, name, **INDEXER, **EVERY_EXPERT, **WIDE[name])
    limits = {"max_model_len": 512, "max_num_batched_tokens": 90, "max_num_seqs": 4}
    params = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=3, seed=0)
    long = random_prompt(150, 256, seed=0)
    with engine(
        path, dtype="float16", tokenizer_mode="hf", compilation_config=GRAPHS, **limits
    ) as llm:
        outputs = generate(llm, [long], params)
        before = dict(counters()["waits"])
        outputs += generate(llm, [long[:131], [7], long[3:99]], params)
        waited = {why for why, count in counters()["waits"].items() if count != before.get(why)}
        kernels = statistics(llm)["kernels"]
    errors = reference.errors(outputs)
    print(name, errors.median(), errors.max())
    assert outputs[1].num_cached_tokens == 128
    assert errors.median() < 0.03
    assert waited == {"Event.synchronize"}
    assert list(kernels["select_entries"]) == ["ascend"]
    assert list(kernels["sparse_attention"]) == ["ascend" if name == "deepseek_v32" else "portable"]
