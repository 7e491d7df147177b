"""A tiny configuration of any architecture, from the defaults of its class."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import count
from typing import Any

from transformers import PreTrainedConfig

from vllm_cairn_testkit.checkpoints import END_OF_TEXT

VOCABULARY = 384
LAYERS = 4

# Heads have published widths, which a card's kernels insist on. Windows and selections are shorter
# than the prompts.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(text_|out_|encoder_|vision_)?hidden_size|d_model|n_embd|word_embed_proj_dim": 256,
    r"embed_dim|projection_(dim|size)|projector_hidden_size": 256,
    r"\w*(intermediate_size|ffn_hidden_size|ffn_dim)\w*|share_expert_dim|n_inner": 128,
    r"num_(hidden_)?layers|n_layers?": LAYERS,
    r"(swa_)?num_(attention_)?heads|n_head|encoder_attention_heads": 4,
    r"(swa_)?num_(key_value|kv)_heads": 2,
    r"(swa_)?head_dim": 64,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"q_lora_rank|hidden_size_per_layer_input": 32,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 12,
    r"index_topk": 11,
    r"linear_num_key_heads": 2,
    r"linear_num_(value_)?heads": 4,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim)": 64,
    r"mamba_d_state|(ssm_)?state_size": 32,
    r"(mamba_)?chunk_size": 16,
    r"depth|encoder_layers": 2,
}
_UNSET = "head_dim", "num_key_value_heads", "num_experts_per_tok"
_LONGEST_CONTEXT = 4096


def shrunk(defaults: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for a tiny configuration like `defaults`. What is `given` stays."""
    stated = vars(defaults)
    own: dict[str, Any] = {
        key: size for key, value in stated.items() if (size := _size(key, value))
    }
    if "kv_lora_rank" in stated:  # Latent attention derives these.
        own["num_key_value_heads"] = own["num_attention_heads"]
        own.pop("head_dim", None)
    if stated.get("max_position_embeddings", 0) > _LONGEST_CONTEXT:
        own["max_position_embeddings"] = _LONGEST_CONTEXT
    own |= _token_ids(stated) | _layer_lists(defaults)
    for key, part in stated.items():
        if isinstance(part, PreTrainedConfig):
            own[key] = {"model_type": part.model_type} | shrunk(part, given.get(key, {}))
    parts = {key for key, part in stated.items() if isinstance(part, PreTrainedConfig)}
    return own | {key: value for key, value in given.items() if key not in parts}


def _size(key: str, value: Any) -> int | None:
    size = next((size for keys, size in _SIZES.items() if re.fullmatch(keys, key)), None)
    if value is None:
        return size if key in _UNSET else None
    return min(size, value) if size and type(value) is int else None


def _token_ids(stated: Mapping[str, Any]) -> dict[str, int]:
    """Those beyond the tiny vocabulary move to its end, which no prompt uses."""
    spare = count(VOCABULARY - 1, -1)
    return {
        key: END_OF_TEXT if key.startswith("eos") else next(spare)
        for key, value in stated.items()
        if re.fullmatch(r"[a-z]\w*_(id|token_index)", key)
        and (isinstance(value, list) or (type(value) is int and value > END_OF_TEXT))
    }


def _layer_lists(defaults: Any) -> dict[str, list[Any]]:
    """Lists with a value for each layer, cut down so that each kind of layer still occurs."""
    depth = getattr(defaults, "num_hidden_layers", None)
    lists = {
        key: value
        for key, value in vars(defaults).items()
        if isinstance(value, list) and len(value) == depth and isinstance(value[0], Hashable)
    }
    kinds = Counter(zip(*lists.values(), strict=True))
    layers = [*kinds, *(LAYERS * [kind for kind, _ in kinds.most_common(1)])][:LAYERS]
    return {key: [layer[n] for layer in layers] for n, key in enumerate(lists)}
