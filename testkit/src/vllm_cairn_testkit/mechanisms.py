"""A tiny checkpoint for each less common kind of experts and of recurrent layer."""

from pathlib import Path
from typing import Any

from vllm_cairn.checks import random_model
from vllm_cairn_testkit.architectures import DELTA_NET
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer, restore_config_class
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

# As a card's attention wants them.
_WIDE = SIZES | {"hidden_size": 256, "head_dim": 64, "intermediate_size": 128}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 512, "q_lora_rank": 32}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}

MECHANISMS: dict[str, dict[str, Any]] = {
    # Experts in the Transformers backend, and its latent attention.
    "qwen2_moe": _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 64},
    "youtu": _LATENT,
    # Experts without a gate, in a latent.
    "nemotron_h": {
        **_EXPERTS,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
        **{"num_hidden_layers": 4, "moe_latent_size": 128, "n_groups": 2, "ssm_state_size": 16},
        **{"mamba_num_heads": 4, "mamba_head_dim": 32, "moe_shared_expert_intermediate_size": 64},
    },
    # Experts that pass their input on.
    "longcat_flash": {
        **_LATENT,
        **{"num_layers": 2, "num_hidden_layers": 4, "n_routed_experts": 8, "moe_topk": 3},
        **{"zero_expert_num": 4, "zero_expert_type": "identity", "ffn_hidden_size": 128},
        **{"expert_ffn_hidden_size": 64, "moe_intermediate_size": 64},
        **{"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "routed_scaling_factor": 2.0},
    },
    "lfm2": {
        **{"num_hidden_layers": 4, "layer_types": ["conv", "full_attention", "conv", "conv"]},
        **{"block_dim": 256, "conv_dim": 256, "conv_bias": True},
    },
    "olmo_hybrid": DELTA_NET,
    "zaya": {
        "num_experts": 4,
        "moe_intermediate_size": 64,
        "router_hidden_size": 32,
        "cca_time1": 3,
    },
    "beam": {
        **_EXPERTS | _WINDOWS,
        **{"num_experts": 8, "n_group": 2, "topk_group": 1, "mlp_layer_types": ["dense", "sparse"]},
    },
    "ergo": {
        **_EXPERTS | _WINDOWS,
        **{"num_experts": 8, "first_dense_intermediate_size": 128, "shared_intermediate_size": 64},
        "global_attention_scale": 1.5,
    },
}


def tiny_mechanism(folder: Path, model_type: str, **config: Any) -> tuple[str, Reference]:
    """Save one of `MECHANISMS`, with changes to its `config`. Returns its path and oracle."""
    restore_config_class(model_type)
    model = random_model(model_type, **_WIDE | MECHANISMS[model_type] | config)
    # transformers would give OLMo's norms names that vLLM does not know.
    model.save_pretrained(folder, save_original_format=model_type != "olmo_hybrid")
    byte_tokenizer().save_pretrained(folder)
    return str(folder), Reference(str(folder))
