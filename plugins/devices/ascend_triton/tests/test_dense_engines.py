"""Dense models and experts on the emulator, through the fusions and the Triton kernels."""

from collections import Counter
from functools import partial

import pytest
from vllm import SamplingParams

from vllm_cairn_ascend import _unused
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.adapters import tiny_adapter
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate, portable_operations, statistics
from vllm_cairn_testkit.gpt_oss import tiny_gpt_oss
from vllm_cairn_testkit.int8_checkpoints import modelslim_copy
from vllm_cairn_testkit.int8_oracle import NOISE, by_the_formulas, layer_errors, typical_error
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.scripted import script

pytestmark = pytest.mark.slow

IN_FP16 = 0.06
LIMITS = {"max_model_len": 400, "max_num_batched_tokens": 100, "max_num_seqs": 4}
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
SERVING = LIMITS | {"dtype": "float16", "compilation_config": GRAPHS, "tokenizer_mode": "hf"}
LONG = random_prompt(170, 256, seed=0)
# In the second step, prompts with and without cached tokens lie between each other.
PROMPTS = [[LONG[:140], [7]], [[*LONG[:128], *LONG[:20]], LONG[3:24], LONG[:150]]]
PARAMS = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=3, seed=0)
# In 16 bits a close choice of experts can tip, so these models choose all of theirs.
DEEPSEEK = {
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 4},
    **{"n_group": 1, "topk_group": 1, "head_dim": 64, "q_lora_rank": 64},
    "moe_intermediate_size": 64,
}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=64)


def serve(path, **arguments):
    """The outputs, the statistics, and the launches of the requests by operator."""
    with engine(path, **(SERVING | arguments)) as llm:
        compiled, before = dict(counters()["compilations"]), Counter(counters()["calls"])
        outputs = [each for batch in PROMPTS for each in generate(llm, batch, PARAMS)]
        counted = statistics(llm)
    assert counters()["compilations"] == compiled
    assert outputs[2].num_cached_tokens == 128
    assert counted["graph_replays"] > 3
    assert counted["kernels_dropped"] == 0
    return outputs, counted, Counter(counters()["calls"]) - before


def test_the_norms_of_heads_go_into_the_rotation(tmp_path, scripted):
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "head_dim": 64}
    path, reference = tiny_architecture(tmp_path, "qwen3_moe", **sizes)
    graphs = GRAPHS | {"cudagraph_capture_sizes": [9]}
    outputs, counted, calls = serve(
        path, speculative_config=script([], 2), compilation_config=graphs
    )
    assert reference.worst_error(outputs) < IN_FP16
    steps = calls["triton.rotate"] / 2
    assert calls["triton.route"] == calls["triton.combine"] == 2 * steps > 0
    assert calls["npu_rms_norm"] + calls["triton.by_rows"] == steps  # Only the first layer's input.
    assert counted["drafts_verified"]


def test_latent_attention_takes_all_prompts_at_once(tmp_path):
    path, reference = tiny_architecture(tmp_path, "deepseek_v3", **DEEPSEEK)
    outputs, counted, calls = serve(path)
    assert reference.worst_error(outputs) < IN_FP16
    assert calls["triton.per_head"] > calls["triton.rotate"] > 0
    assert list(counted["kernels"]["attention_by_runs"]) == ["ascend"]
    assert "attention_with_lse" not in counted["kernels"]


@pytest.mark.parametrize("mxfp4", [False, True])
def test_gpt_oss(tmp_path, mxfp4):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 64}
    path, reference = tiny_gpt_oss(tmp_path, mxfp4, **sizes)
    outputs, counted, calls = serve(path)
    assert reference.worst_error(outputs) < IN_FP16
    assert portable_operations(counted) == ["embed"]
    biased = calls["triton.mxfp4_product" if mxfp4 else "triton.add_by_expert"]
    assert biased == 2 * calls["npu_clipped_swiglu"] > 0
    assert bool(calls["triton.add_by_expert"]) != mxfp4


def test_w8a8_rounds_within_norms_and_gates(qwen3, tmp_path):
    path = modelslim_copy(qwen3, tmp_path, bits=True)
    outputs, _, calls = serve(path)
    off = {"ascend_compilation_config": {"fuse_norm_quant": False, "fuse_qknorm_rope": False}}
    off |= {"ascend_fusion_config": {"fusion_ops_gmmswigluquant": False}}
    unfused, _, more = serve(path, additional_config=off)
    oracle = by_the_formulas(path)
    print(errors := [float(oracle.errors(each).median()) for each in (outputs, unfused)])
    assert errors[0] < 1.5 * errors[1] < NOISE / 4

    fused = {"npu_add_rms_norm_quant", "npu_add_rms_norm_dynamic_quant", "npu_dequant_swiglu_quant"}
    assert fused <= calls.keys() - more.keys()
    # What is left is the rounding of attention's output, and the model's last norm.
    assert calls["npu_quantize"] == calls["triton.rotate"] == 2 * calls["npu_add_rms_norm"]
    assert not calls.keys() & {"npu_dynamic_quant", "npu_swiglu", "npu_rms_norm"}


def test_each_fused_layer_meets_its_formula(tmp_path):
    """The oracle reads each layer's input afterwards, which is a second use of it."""
    source, _ = tiny_architecture(tmp_path / "float", "deepseek_v3", **DEEPSEEK)
    path = modelslim_copy(source, tmp_path / "int8", bits=True)
    with engine(path, dtype="float16", enforce_eager=True) as llm:
        before = Counter(counters()["calls"])
        errors = layer_errors(llm, path, fused=True)
    assert (Counter(counters()["calls"]) - before)["npu_dequant_swiglu_quant"] == 3
    print(max(errors.values()))
    assert max(errors.values()) < 1e-2, errors


def test_mixed_inputs_beside_a_side_stream_and_piecewise_graphs(tmp_path):
    path, reference = tiny_architecture(tmp_path, "deepseek_v3", **DEEPSEEK)
    graphs = {"compilation_config": GRAPHS | {"cudagraph_mode": "PIECEWISE"}}
    options = {"multistream_overlap_shared_expert": True}
    with engine(path, **(SERVING | graphs), quantization="w8a8", additional_config=options) as llm:
        assert typical_error(partial(generate, llm), reference) < NOISE
        kernels = statistics(llm)["kernels"]
    assert all("triton" in kernels[f"round_{each}"] for each in ("inputs", "norm", "gate"))


def test_w4a8_rounds_within_norms_and_gates_too(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    path, reference = tiny_architecture(tmp_path, "qwen3_moe", head_dim=64, **sizes)
    errors = []
    for fuses in True, False:
        options = {"ascend_compilation_config": {"fuse_norm_quant": fuses}}
        options |= {"ascend_fusion_config": {"fusion_ops_gmmswigluquant": fuses}}
        with engine(path, **SERVING, quantization="w4a8", additional_config=options) as llm:
            errors.append(typical_error(partial(generate, llm), reference))
            assert ({"round_norm", "round_gate"} <= statistics(llm)["kernels"].keys()) == fuses
    assert errors[0] < 1.3 * errors[1] < 2 * NOISE


def test_an_adapter_reads_what_its_layer_has_fused(qwen3, tmp_path):
    adapter, adapted = tiny_adapter(tmp_path, qwen3, 1)
    with engine(qwen3, **SERVING, quantization="w8a8", enable_lora=True) as llm:

        def ask(prompts, params):
            requests = [{"prompt_token_ids": list(each)} for each in prompts]
            return llm.generate(requests, params, lora_request=adapter, use_tqdm=False)

        assert typical_error(ask, adapted) < NOISE / 2 < typical_error(ask, Reference(qwen3))
        assert "round_norm" in statistics(llm)["kernels"]


@pytest.mark.parametrize("layout", ["TP2+SP+EP", "PP2"])
def test_beside_layouts(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "head_dim": 64}
    source, reference = tiny_architecture(tmp_path / "float", "qwen3_moe", **sizes)
    path = modelslim_copy(source, tmp_path / "int8", bits=True)
    arguments = SERVING | arguments_for(layout, "FULL_DECODE_ONLY")
    with engine(path, **arguments, kv_cache_memory_bytes=32 << 20) as llm:
        assert typical_error(partial(generate, llm), reference) < NOISE
        kernels = statistics(llm)["kernels"]
    assert {"rope_pair", "round_gate", "answer_held" if "EP" in layout else "round_norm"} <= {
        *kernels
    }


@pytest.mark.parametrize("stages", [1, 2])
def test_taps_and_stages_get_the_residual_of_a_fused_norm(tmp_path, monkeypatch, stages):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    path = tiny_checkpoint(tmp_path / "target", "qwen3", head_dim=64, num_hidden_layers=4)
    (tmp_path / "draft").mkdir()
    draft = tiny_draft(tmp_path / "draft", "eagle3", path, reference := Reference(path))
    arguments = SERVING | {"pipeline_parallel_size": stages, "kv_cache_memory_bytes": 32 << 20}
    greedy = SamplingParams(max_tokens=11, ignore_eos=True, logprobs=3, temperature=0)
    with engine(path, **arguments, quantization="w8a8", speculative_config=dict(draft.spec)) as llm:
        # The draft is trained on the greedy answers to these.
        outputs = generate(llm, [random_prompt(n, 256, n) for n in (17, 23, 38)], greedy)
        counted = llm.collective_rpc("cairn_statistics")[-1]
    print(
        float(reference.errors(outputs).median()),
        counted["drafts_accepted"],
        counted["drafts_verified"],
    )
    assert reference.errors(outputs).median() < NOISE / 4
    assert counted["drafts_accepted"] > counted["drafts_verified"] / 5
    assert "triton" in counted["kernels"]["round_norm"]


def test_a_fusion_that_was_asked_for_in_vain_is_reported(qwen3, monkeypatch):
    said = []
    monkeypatch.setattr(_unused._log, "warning", said.append)
    asked = {"ascend_compilation_config": {"fuse_norm_quant": True, "fuse_qknorm_rope": True}}
    with engine(qwen3, dtype="float16", enforce_eager=True, additional_config=asked):
        pass
    assert [line.split()[0] for line in said] == ["ascend_compilation_config.fuse_norm_quant"]
