"""Telling models apart by their files. Two fine-tunes of one model differ in nothing else."""

import hashlib
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from vllm.config import ModelConfig

__all__ = ["folder_of", "weights_digest"]

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def folder_of(model: ModelConfig) -> Path:
    """Where its files are, also if it is named as on the hub."""
    with suppress(ValueError):  # It is no such name.
        file = try_to_load_from_cache(model.model, "config.json", None, model.revision)
        if isinstance(file, str):
            return Path(file).parent
    return Path(model.model)


def weights_digest(folder: Path) -> str:
    """Of samples of the weights in that folder, or of its name if it has none."""
    kinds = (sorted(folder.glob(f"*.{kind}")) for kind in ("safetensors", "bin", "pt", "gguf"))
    files = next(filter(None, kinds), [])
    digest = hashlib.sha256(b"" if files else bytes(folder))
    for path in files:
        with path.open("rb") as file:
            for number in range(_SAMPLES):
                file.seek(max(0, path.stat().st_size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
