"""What must be equal before two engines may share a block.

vLLM's hash of a block covers its tokens and all before them, the salt, media and an adapter's name.
"""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from vllm_cairn_offload.tiers import Shares

_WEIGHTS = ".safetensors", ".bin", ".pt", ".gguf"
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def engine_digest(config: Any, shares: Shares, prefix: str) -> str:
    parallel, draft = config.parallel_config, config.speculative_config
    facts = [
        prefix,
        [version("vllm"), version("vllm-cairn")],
        _model(config.model_config),
        draft and [draft.method, draft.draft_model_config and _model(draft.draft_model_config)],
        config.load_config.load_format == "dummy",
        [config.device_config.device_type, config.cache_config.cache_dtype],
        [config.cache_config.block_size, parallel.cp_kv_cache_interleave_size],
        [parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size],
        shares.layouts,
    ]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def files_digest(folder: str) -> str:
    """Of samples of its weights, and of its settings: a path can come to hold another model."""
    digest = hashlib.sha256()
    for path in sorted(Path(folder).glob("*")):
        if path.suffix in _WEIGHTS:
            size = path.stat().st_size
            with path.open("rb") as file:
                for number in range(_SAMPLES):
                    file.seek(max(0, size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
                    digest.update(file.read(_SAMPLE_BYTES))
        elif path.name.endswith("config.json"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _model(model: Any) -> list[Any]:
    media, settings = model.multimodal_config, model.hf_config
    folder = model.model
    with suppress(ValueError):  # It is no name on the hub.
        if isinstance(
            file := try_to_load_from_cache(folder, "config.json", None, model.revision), str
        ):
            folder = str(Path(file).parent)
    return [
        [model.model_weights or model.model, model.revision, files_digest(folder)],
        [getattr(settings, "_commit_hash", None), settings.to_dict()],
        [model.dtype, model.quantization, model.disable_sliding_window],
        # Some rotary scalings are chosen by the length.
        "longrope" in str(settings) and model.max_model_len,
        media and [media.mm_processor_kwargs, media.media_io_kwargs],
    ]
