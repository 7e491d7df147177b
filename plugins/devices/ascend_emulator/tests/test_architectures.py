"""One model of each family, at sizes that reach torch_npu's operators.

In 16 bits a close choice of experts can tip, so these models choose all of theirs, by weights that
differ. `cairn check` compares the choice itself, as does the fp32 test here.
"""

from collections import Counter

import pytest
from vllm import SamplingParams

from vllm_cairn_ascend import _unused
from vllm_cairn_ascend._side_streams import SideStream
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import check_architecture, check_states, tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, portable_operations, statistics
from vllm_cairn_testkit.scenarios import random_prompt

TOLERANCES = {"float16": 0.06, "bfloat16": 0.25}
OVERLAP = {"multistream_overlap_shared_expert": True}

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK = LATENT | {
    **{"num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 4},
    **{"n_group": 1, "topk_group": 1, "head_dim": 64},
}
DELTA_NET = EXPERTS | {
    **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128},
}
SHALLOW_K3 = {
    "num_hidden_layers": 3,
    "linear_attn_config": {
        **{"kda_layers": [1, 3], "full_attn_layers": [2], "short_conv_kernel_size": 4},
        **{"num_heads": 4, "head_dim": 16, "use_full_rank_gate": True, "gate_lower_bound": -0.2},
    },
}
K3 = LATENT | SHALLOW_K3 | {"num_experts": 4, "num_experts_per_token": 4}

MOE = {"route", "dispatch", "grouped_linear", "combine"}
MLA = {"per_head", "latent_attention", "attention_by_runs", "cache_write"}
RECURRENT = {"recur_tokens", "recur_rows"}
# By architecture: its sizes, a dtype, and the operations that torch_npu must serve.
FAMILIES = {
    "qwen3_moe": (EXPERTS | {"head_dim": 64}, "float16", MOE | {"paged_attention"}),
    "deepseek_v3": (DEEPSEEK, "float16", MOE | MLA | {"start_shared"}),
    "qwen3_5_moe_text": (
        DELTA_NET,
        "bfloat16",
        MOE | RECURRENT | {"paged_attention", "start_shared"},
    ),
    "kimi_k3": (K3, "float16", MOE | MLA | {"start_shared"}),
}


def serving(path, mode, **arguments):
    graphs = {"cudagraph_mode": mode} | (
        {} if mode == "NONE" else {"cudagraph_capture_sizes": [4, 24]}
    )
    limits = {"max_model_len": 512, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    return engine(path, compilation_config=graphs, tokenizer_mode="hf", **limits, **arguments)


def chunks_hits_and_a_mixed_batch(llm):
    params = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=3, seed=0)
    block = llm.llm_engine.vllm_config.cache_config.block_size
    long = random_prompt(block + 20, 256, seed=0)
    outputs = generate(llm, [long], params)
    outputs += generate(llm, [long[: block + 1], [7], long[3:9], long[: block + 19]], params)
    assert outputs[1].num_cached_tokens == block
    return outputs


def waits_of_decode_steps(llm):
    core = llm.llm_engine
    for number in range(3):
        params = SamplingParams(max_tokens=9, ignore_eos=True)
        core.add_request(str(number), {"prompt_token_ids": [number] * 3}, params)
    for _ in range(3):
        core.step()
    before = Counter(counters()["waits"])
    assert all(core.step() for _ in range(4))
    return Counter(counters()["waits"]) - before


@pytest.mark.parametrize(
    "mode",
    ["FULL_AND_PIECEWISE", *(pytest.param(m, marks=pytest.mark.slow) for m in ("NONE", "FULL"))],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_on_torch_npu_and_waits_once_a_step(tmp_path, without_triton, family, mode):
    sizes, dtype, operations = FAMILIES[family]
    path, reference = tiny_architecture(tmp_path, family, **sizes)
    options = OVERLAP | {"weight_nz_mode": 2, "weight_prefetch_config": {"enabled": True}}
    with serving(path, mode, dtype=dtype, additional_config=options) as llm:
        outputs = chunks_hits_and_a_mixed_batch(llm)
        assert waits_of_decode_steps(llm) == {"Event.synchronize": 4}
        counted = statistics(llm)
    print(family, mode, error := reference.worst_error(outputs))
    assert error < TOLERANCES[dtype]
    assert operations <= set(counted["kernels"]) - set(portable_operations(counted))
    assert (counted.get("graph_replays", 0) > 10) == (mode != "NONE")


@pytest.mark.parametrize("mode", [pytest.param("NONE", marks=pytest.mark.slow), "FULL_DECODE_ONLY"])
def test_the_fused_preprocessing_shares_the_cache_with_the_plain_one(tmp_path, mode):
    sizes = DEEPSEEK | {"hidden_size": 6144, "q_lora_rank": 1536, "num_hidden_layers": 1}
    path, reference = tiny_architecture(tmp_path, "deepseek_v3", **sizes)
    with serving(path, mode, dtype="bfloat16", additional_config={"enable_mlapo": True}) as llm:
        outputs = chunks_hits_and_a_mixed_batch(llm)
        kernels = statistics(llm)["kernels"]
    print(mode, error := reference.worst_error(outputs))
    assert error < TOLERANCES["bfloat16"]
    assert list(kernels["preprocess"]) == list(kernels["attention_by_runs"]) == ["ascend"]


@pytest.mark.slow
def test_qwen3_5_with_its_published_head_size_and_fp32_state(tmp_path, without_triton):
    sizes = DELTA_NET | {"head_dim": 256, "mamba_ssm_dtype": "float32"}
    path, reference = tiny_architecture(tmp_path, "qwen3_5_moe_text", **sizes)
    with serving(path, "FULL_DECODE_ONLY", dtype="bfloat16") as llm:
        outputs = chunks_hits_and_a_mixed_batch(llm)
        assert waits_of_decode_steps(llm) == {"Event.synchronize": 4}
        portable = set(portable_operations(statistics(llm)))
    assert portable & {"paged_attention", *RECURRENT} == {"recur_tokens"}
    assert reference.worst_error(outputs) < TOLERANCES["bfloat16"]


@pytest.mark.slow
def test_fp32_with_grouped_routing_and_the_portable_paths_in_graphs(tmp_path, without_triton):
    sizes = SHALLOW_K3 | {"num_expert_group": 2, "topk_group": 1}
    model = tiny_architecture(tmp_path, "kimi_k3", mxfp4=True, **sizes)
    graphs = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [8]}
    counted = check_architecture(*model, compilation_config=graphs, additional_config=OVERLAP)
    assert list(counted["kernels"]["route"]) == ["ascend"]
    assert list(counted["kernels"]["grouped_mxfp4"]) == ["ascend"]
    assert {"latent_attention", *RECURRENT} <= set(portable_operations(counted))


@pytest.mark.slow
def test_mamba2_whose_state_never_leaks(tmp_path):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
    counted = check_states(*tiny_architecture(tmp_path, "mamba2"), compilation_config=graphs)
    assert counted["graph_replays"] > 10
    assert counted["graph_callbacks"] == 0


def test_shared_experts_that_nothing_waits_for(tmp_path, monkeypatch):
    path, _ = tiny_architecture(tmp_path, "deepseek_v3")
    monkeypatch.setattr(SideStream, "join", lambda stream: None)
    with (
        pytest.raises(RuntimeError, match="without waiting"),
        serving(path, "NONE", additional_config=OVERLAP | {"kernel_trial": False}),
    ):
        pass


def test_a_fusion_that_nothing_takes_is_reported(wide_heads, monkeypatch):
    said = []
    monkeypatch.setattr(_unused._log, "warning", said.append)
    with serving(wide_heads, "NONE", additional_config=OVERLAP | {"enable_mlapo": True}):
        pass
    assert sorted(line.split(" has no effect: ")[0] for line in said) == ["enable_mlapo", *OVERLAP]
