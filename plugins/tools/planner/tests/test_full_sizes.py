"""The largest models, against the parameter counts that their publishers give."""

import pytest

pytestmark = pytest.mark.slow

# transformers' defaults are DeepSeek V3's sizes.
V3 = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "dtype": "bfloat16"}
V3 |= {"max_position_embeddings": 163840, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

_FULL = [*range(4, 93, 4), 93]
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
K3_TEXT = {
    **{"model_type": "kimi_linear", "dtype": "bfloat16", "vocab_size": 163840},
    **{"hidden_size": 7168, "intermediate_size": 33792, "num_hidden_layers": 93},
    **{"num_attention_heads": 96, "num_key_value_heads": 96, "max_position_embeddings": 1 << 20},
    "linear_attn_config": {
        **{"kda_layers": [n for n in range(1, 94) if n not in _FULL], "full_attn_layers": _FULL},
        **{"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4},
        **{"use_full_rank_gate": True, "gate_lower_bound": -5},
    },
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"v_head_dim": 128, "mla_use_nope": True, "mla_use_output_gate": True},
    **{"num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2},
    **{"moe_intermediate_size": 3072, "first_k_dense_replace": 1, "routed_scaling_factor": 1.0},
    **{"routed_expert_hidden_size": 3584, "latent_moe_use_norm": True, "attn_res_block_size": 12},
    **{"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
    "quantization_config": {
        **{"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _MXFP4}},
        "ignore": ["re:^(?!.*[.]experts[.]).*"],
    },
}
K3 = {"model_type": "kimi_k3", "architectures": ["KimiLinearForCausalLM"], "text_config": K3_TEXT}
DSPARK = {
    **{"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "dtype": "bfloat16"},
    **{"hidden_size": 7168, "intermediate_size": 14336, "num_hidden_layers": 5},
    **{"num_attention_heads": 64, "num_key_value_heads": 16, "head_dim": 128},
    **{"vocab_size": 163840, "max_position_embeddings": 1 << 20, "mask_token_id": 3},
    **{"target_layer_ids": [7, 23, 51, 67, 83], "markov_rank": 256, "block_size": 7},
}
ALONE = "--enforce-eager", "--max-model-len", 256, "--max-num-seqs", 1


def test_deepseek_v3_in_w8a8_on_16_dies(plan, folder_with):
    model, layout = folder_with(V3), ("-tp", 8, "-dp", 2, "--enable-expert-parallel")
    made = plan(model, *layout, "--max-model-len", 16384, "--max-num-seqs", 32, weights="w8a8")
    assert made.refusals == []
    assert "ascend" in made.kernels["exchange_on_device"]
    # On one card, nothing is held twice.
    whole = plan(model, *ALONE, weights="w8a8", workloads=[])
    assert whole.memory[0].weights == pytest.approx(671e9, rel=0.02)


def test_deepseek_v3_in_its_own_fp8_and_in_w4a8(plan, folder_with):
    model, layout = folder_with(V3 | {"quantization_config": FP8}), ("-tp", 16, "-ep")
    fp8, w4a8 = (plan(model, *layout, *ALONE, weights=w, workloads=[]) for w in (None, "w4a8"))
    assert fp8.refusals == w4a8.refusals == []
    assert fp8.kernels["int8_grouped_linear"] == w4a8.kernels["int4_grouped_linear"] == ["ascend"]
    assert 16 * fp8.memory[0].weights == pytest.approx(671e9, rel=0.04)  # Each has a few whole.
    in_experts = 58 * 256 * 3 * 7168 * 2048
    saved = 16 * (fp8.memory[0].weights - w4a8.memory[0].weights)
    assert saved == pytest.approx(in_experts / 2, rel=0.01)


def test_kimi_k3_in_a_pipeline_with_sp_and_dspark(plan, folder_with):
    model, layout = (
        folder_with(K3),
        ("-tp", 16, "-pp", 2, "--nnodes", 2, "--enable-expert-parallel"),
    )
    spec = {"method": "dspark", "model": str(folder_with(DSPARK)), "num_speculative_tokens": 7}
    options = "--speculative-config", spec, "--additional-config", {"enable_flashcomm1": True}
    # The weights all but fill 32 dies: at the default of 0.9, each is a quarter of a GB short.
    room = "--max-model-len", 32768, "--max-num-seqs", 16, "--gpu-memory-utilization", 0.95
    made = plan(model, *layout, *options, *room)
    assert made.refusals == []
    whole = plan(model, *ALONE, weights="bf16", workloads=[])
    assert whole.memory[0].weights == pytest.approx(2 * 2.8e12, rel=0.02)
