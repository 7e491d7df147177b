"""What must be equal before two engines may share a block.

vLLM's hash of a block covers its tokens and all before them, the salt, media and an adapter's name.
"""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm_cairn_kv_transfer.files import folder_of, weights_digest
from vllm_cairn_offload.tiers import Shares


def engine_digest(config: Any, shares: Shares, prefix: str) -> str:
    parallel, draft = config.parallel_config, config.speculative_config
    facts = [
        prefix,
        [version("vllm"), version("vllm-cairn"), version("transformers")],
        _model(config.model_config),
        _overrides(config.model_config),
        draft and [draft.method, draft.draft_model_config and _model(draft.draft_model_config)],
        config.load_config.load_format == "dummy",
        [config.device_config.device_type, config.cache_config.cache_dtype],
        [config.cache_config.block_size, parallel.cp_kv_cache_interleave_size],
        [parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size],
        shares.layouts,
    ]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def files_digest(folder: str | Path) -> str:
    """Of its weights and its settings: a path can come to hold another model."""
    files = sorted([*Path(folder).glob("*config.json"), *Path(folder).glob("params.json")])
    settings = b"".join(path.read_bytes() for path in files)
    return weights_digest(Path(folder)) + hashlib.sha256(settings).hexdigest()[:16]


def _overrides(model: Any) -> object:
    """Not the settings that result, if possible: a model's class in this process rewrites those."""
    is_plain = isinstance(model.hf_overrides, dict) and not model.hf_config_path
    return model.hf_overrides if is_plain else model.hf_config.to_dict()


def _model(model: Any) -> list[Any]:
    media, settings, folder = model.multimodal_config, model.hf_config, folder_of(model)
    return [
        [model.model_weights or model.model, model.revision, files_digest(folder)],
        [getattr(settings, "_commit_hash", None), model.config_format],
        [model.dtype, model.quantization, model.disable_sliding_window],
        # Some rotary scalings are chosen by the length.
        "longrope" in str(settings) and model.max_model_len,
        media and [media.mm_processor_kwargs, media.media_io_kwargs],
    ]
