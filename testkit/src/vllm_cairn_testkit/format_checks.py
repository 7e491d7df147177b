"""Holding an engine with quantized weights against the floats that they stand for."""

from pathlib import Path
from typing import Any

from vllm_cairn_testkit.architectures import ARCHITECTURES, check_architecture, tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.dequantizing import dequantized_copy
from vllm_cairn_testkit.engines import engine
from vllm_cairn_testkit.layer_probes import layer_errors, layer_outputs
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

_WIDE: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3_moe": {"moe_intermediate_size": 64},
    "qwen3_5_moe_text": {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "deepseek_v3": {"moe_intermediate_size": 64, "kv_lora_rank": 64, "q_lora_rank": 32},
}


def tiny_in_groups(folder: Path, model_type: str, **config: Any) -> str:
    """A float checkpoint whose inputs make whole groups of 32, on two ranks too."""
    config = {"intermediate_size": 128} | _WIDE.get(model_type, {}) | config
    if model_type in ARCHITECTURES:
        return tiny_architecture(folder, model_type, **config)[0]
    return tiny_checkpoint(folder, model_type, **config)


def check_weights_only(path: str, **arguments: Any) -> dict[str, Any]:
    """`check_architecture` against transformers, for a format whose inputs stay floats."""
    floats = dequantized_copy(path, Path(f"{path}-floats"))
    return check_architecture(path, Reference(floats), **arguments)


def errors_by_layer(path: str, **arguments: Any) -> dict[str, float]:
    """The `layer_errors` against an engine that has the `dequantized_copy`."""
    outputs = []
    for model in path, dequantized_copy(path, Path(f"{path}-floats")):
        with engine(model, enforce_eager=True, tokenizer_mode="hf", **arguments) as llm:
            outputs.append(layer_outputs(llm))
    errors = layer_errors(*outputs)
    print(f"worst of {len(errors)} layers: {max(errors.values()):.2g}")
    return errors
