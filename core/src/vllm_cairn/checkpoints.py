"""What a checkpoint's files hold, going by their headers alone."""

import json
from pathlib import Path
from typing import Any

import attrs
from huggingface_hub import snapshot_download
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from vllm_cairn.errors import StartupError

__all__ = ["StoredTensor", "checkpoint_folder", "stored_tensors"]

_REMEDY = "Download or copy the file again."


@attrs.frozen
class StoredTensor:
    """A tensor in a checkpoint's file. `dtype` is safetensors' name, such as "BF16" or "I8"."""

    file: Path
    dtype: str
    shape: tuple[int, ...]


def checkpoint_folder(config: VllmConfig) -> Path:
    """The folder of the model's weights, which are downloaded if need be."""
    model = config.model_config
    if Path(model.model).is_dir():
        return Path(model.model)
    get_model_loader(config.load_config).download_model(model)
    cache = config.load_config.download_dir
    return Path(
        maybe_download_from_modelscope(model.model, model.revision)
        # Without the pattern, it would insist on the files that vLLM does not fetch.
        or snapshot_download(
            model.model,
            revision=model.revision,
            cache_dir=cache,
            local_files_only=True,
            ignore_patterns="*",
        )
    )


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of its safetensors files, by name. A `StartupError` names the damaged files."""
    tensors, faults = dict[str, StoredTensor](), []
    for file in sorted(folder.glob("*.safetensors")):
        try:
            tensors |= tensors_in(file)
        except StartupError as fault:
            faults.append(fault)
    StartupError.raise_all(faults)
    return tensors


def tensors_in(file: Path) -> dict[str, StoredTensor]:
    """The tensors of one safetensors file, by name. If it is damaged, that is a `StartupError`."""
    header, room = _header(file)
    tensors = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["data_offsets"][1] > room:
            raise StartupError(f"{file} is truncated: it ends within {name}.", _REMEDY)
        tensors[name] = StoredTensor(file, entry["dtype"], tuple(entry["shape"]))
    return tensors


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """Its tensors' entries, and the bytes after them. The library opens only a whole file."""
    size = file.stat().st_size
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        try:
            header = json.loads(opened.read(length) if length <= size else b"")
        except ValueError:
            raise StartupError(f"{file} is truncated or damaged in its header.", _REMEDY) from None
    header.pop("__metadata__", None)
    return header, size - 8 - length
