"""A tiny GLM-5, whose layers may reuse a selection as those of 5.2 do."""

from pathlib import Path
from typing import Any

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

_CONFIG = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 32, "v_head_dim": 32},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "first_k_dense_replace": 1},
    **{"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    **{"index_n_heads": 32, "index_head_dim": 32, "index_topk": 11, "intermediate_size": 128},
    "rms_norm_eps": 1e-6,  # transformers gives the latents' norms this one, whatever the config.
}


def tiny_glm(folder: Path, pattern: str = "FSSF", **config: Any) -> tuple[str, Reference]:
    """`pattern` has an F for each layer with an indexer, and an S for each without."""
    kinds = ["full" if letter == "F" else "shared" for letter in pattern]
    layers = {"num_hidden_layers": len(kinds), "indexer_types": kinds}
    path = tiny_checkpoint(folder, "glm_moe_dsa", **(_CONFIG | layers | config))
    return path, Reference(path)
