"""What must work on every supported vLLM."""

import os
import subprocess
import sys

import pytest
import vllm

from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario, random_prompt


def test_both_kinds_of_cache_match_transformers(tiny_windowed):
    assert vllm.__version__ == os.environ.get("EXPECTED_VLLM", vllm.__version__)
    with engine(tiny_windowed, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(tiny_windowed))
        assert statistics(llm)["graph_replays"] > 50
    assert all(error < TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_5_text"])
def test_latent_caches_and_recurrent_states_match_transformers(tmp_path, architecture):
    counters = check_architecture(*tiny_architecture(tmp_path, architecture))
    assert counters["graph_replays"] > 50


@pytest.mark.slow
def test_four_ranks_of_a_hybrid_with_experts_match_transformers(tmp_path):
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    counters = check_architecture(*tiny_architecture(tmp_path, "qwen3_5_moe_text"), **layout)
    assert counters["pipeline_bytes_sent"] > 0


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_prefix_hits_of_a_hybrid_whose_blocks_grew_in_the_engines_own_process(tmp_path, stages):
    wide = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "max_position_embeddings": 1024}
    path, reference = tiny_architecture(tmp_path, "qwen3_5_text", **wide)
    limits = {"max_num_batched_tokens": 416, "max_num_seqs": 4, "kv_cache_memory_bytes": 64 << 20}
    params = vllm.SamplingParams(max_tokens=4, ignore_eos=True, logprobs=5, seed=1)
    text = random_prompt(900, 256, seed=0)
    llm = vllm.LLM(path, dtype="float32", pipeline_parallel_size=stages, **limits)
    try:
        generate(llm, [text[:700], text[:900], text[:300]], params)
        outputs = generate(llm, [text[:800], text[:600], text[:270]], params)
    finally:
        llm.llm_engine.engine_core.shutdown()
    assert [output.num_cached_tokens for output in outputs] == [768, 512, 256]
    assert reference.worst_error(outputs) < TOLERANCE


@pytest.mark.slow
def test_a_script_with_the_worker_in_a_process_of_its_own(tiny_llama):
    program = f"""
import torch, vllm
torch.ones(512, 512).softmax(-1)  # A script may have used torch's threads before the engine forks.
llm = vllm.LLM({tiny_llama!r}, distributed_executor_backend="mp", kv_cache_memory_bytes=1 << 20)
params = vllm.SamplingParams(max_tokens=3, logit_bias={{64: 100}}, prompt_logprobs=1)
print("said", llm.generate("x" * 300, params)[0].outputs[0].text)
"""
    assert "said aaa" in subprocess.check_output(
        [sys.executable, "-c", program], text=True, timeout=600
    )
