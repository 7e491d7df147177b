"""What both sides must have in common for a cache to mean the same to them."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from vllm_cairn_kv_transfer.files import folder_of, weights_digest

_ORIGINAL = "original_max_position_embeddings"
# Which prompt of a call it is, by vLLM's name for a completion.
_PLACE = re.compile(r"(?:\d+_)?cmpl-.*?-(\d+)(?:-[0-9a-f]{8})?")


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def prompt_digest(request: Request) -> str:
    """Media count by their content: vLLM's names for them may hold a path or a request's id.

    Equal prompts of one call differ, as they may go to engines that cannot share a lease.
    """
    place = (named := _PLACE.fullmatch(request.request_id)) and int(named[1])
    embeddings = list(_contents(request.prompt_embeds))
    media = [
        [part for _, field in sorted((item.data or {}).items()) for part in _contents(field.data)]
        or item.identifier
        for item in request.mm_features
    ]
    adapter = request.lora_request and request.lora_request.lora_name
    given = request.prompt_token_ids, embeddings, media, adapter, request.cache_salt
    return _digest(*given, place or 0)


def _contents(data: object) -> Iterator[str]:
    if isinstance(data, torch.Tensor):
        yield hashlib.sha256(
            data.reshape(-1).contiguous().view(torch.uint8).numpy().data
        ).hexdigest()
    elif isinstance(data, list | tuple):
        for each in data:
            yield from _contents(each)


def setup_of(config: VllmConfig, plan: KVCacheConfig) -> dict[str, str]:
    """Blocks that have grown to hold a recurrent state may differ, as they do with the layout."""
    model, cache = config.model_config, config.cache_config
    rotary = getattr(model.hf_text_config, "rope_parameters", None) or {}
    block = max((group.block_size for group in plan.kv_cache_groups), default=0)
    scaling = list(_scaling(rotary))
    if "longrope" in str(rotary):  # vLLM chooses its factors by the length.
        original = rotary.get(_ORIGINAL) or getattr(model.hf_text_config, _ORIGINAL, 0)
        scaling.append(
            f"--max-model-len {'above' if model.max_model_len > original else 'within'} {original}"
        )
    return {
        "model": f"{model.architectures[0]} with weights {weights_digest(folder_of(model))}",
        "rotary settings": ", ".join(scaling),
        "dtype": str(model.dtype).removeprefix("torch."),
        "cache dtype": cache.cache_dtype,
        "block size": "any" if plan.has_mamba_layers else str(block),
    }


def _scaling(rotary: Mapping[str, Any]) -> Iterator[str]:
    """What users override. A model's class may have rewritten the other keys, in one process."""
    for key, value in sorted(rotary.items()):
        if isinstance(value, Mapping):
            yield from _scaling(value)
        elif key in ("factor", "rope_theta") and value:
            yield f"{key} {value:g}"
