"""A tiny gpt-oss, in floats or with its experts in MXFP4 as OpenAI publishes them."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from vllm_cairn_testkit import quantized_checkpoints
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

_TINY = {
    **{"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
    "sliding_window": 21,
    "rope_parameters": {
        **{"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "truncate": False},
        **{"original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0},
    },
}


def tiny_gpt_oss(folder: Path, mxfp4: bool = False, **config: Any) -> tuple[str, Reference]:
    """Its path and its oracle, which has the weights that transformers reads from it."""
    path = tiny_checkpoint(folder, "gpt_oss", **(_TINY | config))
    reference, tensors = Reference(path), load_file(folder / "model.safetensors")
    for name, stack in reference.module.named_parameters():
        if name.endswith("gate_up_proj"):  # So that many outputs reach the activation's limit.
            tensors[name] = stack.data.mul_(4)
        if name.endswith("down_proj"):
            tensors[name] = stack.data.div_(8)
        if mxfp4 and name.endswith("_proj"):
            parts = quantized_checkpoints.mxfp4().write(tensors.pop(name).mT.flatten(0, 1))
            blocks = parts["weight_packed"].view(len(stack), stack.shape[2], -1, 16)
            scales = parts["weight_scale"].view(blocks.shape[:3])
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.data.copy_(convert_moe_packed_tensors(blocks, scales, dtype=stack.dtype))
    save_file(tensors, folder / "model.safetensors")
    if mxfp4:
        entries = json.loads((folder / "config.json").read_text())
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        entries["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
        (folder / "config.json").write_text(json.dumps(entries))
    return path, reference
