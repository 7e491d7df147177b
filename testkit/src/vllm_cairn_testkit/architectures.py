"""A tiny checkpoint of each architecture with experts, latent attention or recurrent layers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import LLM

from vllm_cairn_testkit._streams import StreamsReference
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.deepseek_v4 import tiny_v4
from vllm_cairn_testkit.deepseek_v41 import tiny_v41
from vllm_cairn_testkit.engines import engine, statistics
from vllm_cairn_testkit.moonshot import tiny_k3
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_at_state_edges, errors_by_scenario

__all__ = ["check_architecture", "tiny_architecture"]

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 40}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 48,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "moe_intermediate_size": 48,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
}
_DEEPSEEK = _LATENT | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
DELTA_NET = _HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}

_CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    # With few heads, tokens would tie at a score of zero.
    "deepseek_v32": _DEEPSEEK | {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 11},
    "mamba2": {
        **{"num_heads": 8, "intermediate_size": 128, "state_size": 32},
        "n_groups": 2,
        "time_step_limit": (0.3, 1.5),
    },
    "qwen3_next": DELTA_NET | _SHARED,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | _SHARED,
    "kimi_linear": {
        **_LATENT,
        **_HYBRID,
        **{"q_lora_rank": None, "num_local_experts": 8, "linear_num_heads": 4},
        "linear_head_dim": 16,
    },
}

_AS_PUBLISHED: dict[str, Callable[..., Any]] = {
    "kimi_k3": tiny_k3,
    "deepseek_v4": tiny_v4,
    "deepseek_v41": tiny_v41,
}
ARCHITECTURES = (*_CONFIGS, *_AS_PUBLISHED)
"""Their model types."""


def tiny_architecture(folder: Path, model_type: str, **config: Any) -> tuple[str, Reference]:
    """Save one of `ARCHITECTURES`, with changes to its `config`. Returns its path and oracle."""
    if model_type in _AS_PUBLISHED:
        model = _AS_PUBLISHED[model_type](folder, **config)
        oracle = StreamsReference if hasattr(model.config, "hc_mult") else Reference
        return str(folder), oracle(model)
    path = tiny_checkpoint(folder, model_type, **(_CONFIGS[model_type] | config))
    return path, Reference(path)


def check_architecture(path: str, reference: Reference, **arguments: Any) -> dict[str, Any]:
    """Assert that an fp32 engine matches in `errors_by_scenario`. Returns its `statistics`."""
    cached = {"enable_prefix_caching": True}  # Not vLLM's default for a model without attention.
    return _check(errors_by_scenario, path, reference, cached | arguments)


def check_states(path: str, reference: Reference, **arguments: Any) -> dict[str, Any]:
    """The same for `errors_at_state_edges`."""
    uncached = {"enable_prefix_caching": False}
    return _check(errors_at_state_edges, path, reference, uncached | arguments)


def _check(
    compare: Callable[[LLM, Reference], dict[str, float]],
    path: str,
    reference: Reference,
    arguments: dict[str, Any],
) -> dict[str, Any]:
    if isinstance(reference, StreamsReference):  # Each of V4's windows takes blocks too.
        arguments = {"num_gpu_blocks_override": 36} | arguments
    # vLLM would take K3's own tokenizer class, whatever the checkpoint has.
    with engine(path, **(CRAMPED | {"tokenizer_mode": "hf"} | arguments)) as llm:
        errors = compare(llm, reference)
        counters = statistics(llm)
    print(errors)
    assert all(error < TOLERANCE for error in errors.values()), errors
    return counters
