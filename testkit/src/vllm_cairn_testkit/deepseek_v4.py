"""A tiny DeepSeek V4 from transformers, saved as DeepSeek publishes its own."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.checkpoints import END_OF_TEXT, VOCABULARY, byte_tokenizer

__all__: list[str] = []

_TINY: dict[str, Any] = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 4, "num_hash_layers": 3},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 48, "sliding_window": 12},
    **{"q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "qk_rope_head_dim": 12},
    # 128 names a kind of layer. A lower rate lets short prompts hold several of its entries.
    **{"compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 32},
    **{"max_position_embeddings": 512, "rope_theta": 10000, "compress_rope_theta": 1000},
    "rope_scaling": {
        **{"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
        **{"beta_fast": 32, "beta_slow": 1},
    },
    # With few heads, entries would tie at a score of zero.
    **{"index_n_heads": 32, "index_head_dim": 16, "index_topk": 5},
    **{"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    **{"swiglu_limit": 2.0, "hc_sinkhorn_iters": 3, "num_nextn_predict_layers": 0},
    **{"bos_token_id": None, "eos_token_id": END_OF_TEXT},
}
_PUBLISHED = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^hc_head\.hc": "hc_head",
    r"attn\.norm": "attn.kv_norm",
}


def tiny_v4(folder: Path, **config: Any) -> Any:
    """Save a `randomized` V4 without a draft, and return transformers' model."""
    keys = _TINY | config
    model = v4_model(AutoConfig.for_model("deepseek_v4", **json.loads(json.dumps(keys))))
    save_file(published_tensors(model, folder), folder / "model.safetensors")
    outer = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    (folder / "config.json").write_text(json.dumps(outer | keys))
    byte_tokenizer().save_pretrained(folder)
    return model


def v4_model(config: Any) -> Any:
    made = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model, generator = randomized(made), torch.Generator().manual_seed(0)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            ranks = torch.rand(len(table), config.n_routed_experts, generator=generator)
            table.copy_(ranks.topk(table.shape[1]).indices)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("position_bias"):  # It would be too small to matter.
                weight.mul_(5)
    return model


def published_tensors(model: Any, scratch: Path) -> dict[str, Tensor]:
    """transformers turns most of its names back into DeepSeek's as it saves."""
    model.save_pretrained(scratch)
    tensors = {}
    for name, tensor in load_file(scratch / "model.safetensors").items():
        for pattern, replacement in _PUBLISHED.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.clone()
    return tensors
