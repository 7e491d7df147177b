"""A tiny checkpoint for each variant of attention."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.gpt_oss import tiny_gpt_oss
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

_CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "alibi": ("bloom", {"n_layer": 2, "n_head": 4}),
    "chunks": (
        "llama4_text",
        {
            **{
                "attention_chunk_size": 21,
                "no_rope_layers": [1, 0],
                "attn_temperature_tuning": False,
            },
            **{"num_local_experts": 4, "intermediate_size": 64, "intermediate_size_mlp": 64},
        },
    ),
    "shared": (
        "gemma4_text",
        {
            **{"num_hidden_layers": 6, "num_kv_shared_layers": 2, "sliding_window": 21},
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            **{"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 257},
            "global_head_dim": 32,
        },
    ),
}
VARIANTS = "sinks", *_CONFIGS


def tiny_variant(folder: Path, variant: str, **config: Any) -> tuple[str, Reference]:
    """Save a model with one of `VARIANTS`. Returns its path and its oracle."""
    if variant == "sinks":
        return tiny_gpt_oss(folder, **config)
    model_type, own = _CONFIGS[variant]
    path = tiny_checkpoint(folder, model_type, **own | config)
    if variant == "shared":
        _scale_keys(folder / "model.safetensors")
    return path, Reference(path)


def _scale_keys(file: Path) -> None:
    """Gemma 4 leaves the scale of scores to its norms. This makes them as sharp as the others'."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith("k_norm.weight"):
            tensor *= 1.5**2 / len(tensor) ** 0.5
    save_file(tensors, file, {"format": "pt"})
