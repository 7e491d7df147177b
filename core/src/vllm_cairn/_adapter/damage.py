"""Naming a checkpoint's damaged files. Their readers often do not, and some pass them over."""

import json
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from vllm_cairn.errors import StartupError

_TOKENIZER = {
    "added_tokens.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
_PROCESSOR = {
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
}
_POOLER = {"modules.json", "sentence_bert_config.json", "1_Pooling/config.json"}
_DESCRIPTIONS = {"config.json", "hf_quant_config.json"}


def review(model: Any) -> None:
    """Takes vLLM's `ModelConfig`, and refuses if a small file that will be read is damaged."""
    names = set(_DESCRIPTIONS)
    names |= {"generation_config.json"} if model.generation_config == "auto" else set()
    names |= _PROCESSOR if model.multimodal_config else set()
    names |= _POOLER if model.pooler_config else set()
    folder = _folder_of(model.model, model.revision)
    faults = list(_damaged(folder, names)) if folder else []
    tokenizer = _folder_of(model.tokenizer, model.tokenizer_revision)
    if tokenizer and not model.skip_tokenizer_init:
        older = {"merges.txt", "spiece.model", "tokenizer.model", "vocab.json", "vocab.txt"}
        unused = older if (tokenizer / "tokenizer.json").exists() else set()
        faults += _damaged(tokenizer, _TOKENIZER | older - unused)
    StartupError.raise_all(faults)


def in_local_weights(config: Any) -> list[StartupError]:
    """Takes a `VllmConfig`. Weights from a hub may not have been downloaded yet."""
    folder = Path(config.model_config.model)
    is_read = config.load_config.load_format in ("auto", "hf", "safetensors", "pt")
    return in_weights(folder) if is_read and folder.is_dir() else []


def in_config(folder: Path) -> list[StartupError]:
    """vLLM reads these files before it asks Cairn. If one is damaged, the others come with it."""
    if faults := list(_damaged(folder, _DESCRIPTIONS | _POOLER | _PROCESSOR)):
        faults += [*_damaged(folder, {"generation_config.json", *_TOKENIZER}), *in_weights(folder)]
    return faults


def in_weights(folder: Path) -> list[StartupError]:
    """Among the weights that a loader would read, and their index."""
    safe = any(folder.glob("*.safetensors")) or (folder / "model.safetensors.index.json").exists()
    index = "model.safetensors.index.json" if safe else "pytorch_model.bin.index.json"
    faults = list(_damaged(folder, [index]))
    if (folder / index).exists() and not faults:
        names = set(_json_in(folder / index)["weight_map"].values())
    else:
        patterns = ["*.safetensors"] if safe else ["pytorch_model*.bin", "*.pt"]
        names = {file.name for pattern in patterns for file in folder.glob(pattern)}
    for name in sorted(name for name in names if not (folder / name).exists()):
        faults.append(StartupError(f"{folder / name} is missing.", "Download or copy it again."))
    return [*faults, *_damaged(folder, names)]


def _folder_of(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    if Path(name).is_dir():
        return Path(name)
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
    except HFValidationError:  # It names a file, or lies in an object store.
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _damaged(folder: Path, names: Collection[str]) -> Iterator[StartupError]:
    for file in (folder / name for name in sorted(names) if (folder / name).exists()):
        try:
            _READERS.get(file.name, _READERS.get(file.suffix, Path.stat))(file)
        except StartupError as fault:
            yield fault
        except Exception as error:  # Each reader has kinds of its own.
            cause = " ".join(str(error).split()).split(". ")[0].rstrip(".")[:200] or repr(error)
            yield StartupError(f"{file} is damaged: {cause}.", "Download or copy the file again.")


def _json_in(file: Path) -> Any:
    content: Any = json.loads(file.read_text("utf-8"))
    if not isinstance(content, list if file.name == "modules.json" else dict):
        raise ValueError("it does not hold the JSON object that it should")
    if file.name.endswith(".index.json") and "weight_map" not in content:
        raise ValueError("it has no weight_map")
    return content


def _read_tokenizer(file: Path) -> None:
    if not isinstance(_json_in(file).get("model"), dict):
        raise ValueError("it describes no model")


def _read_safetensors(file: Path) -> None:
    from safetensors import safe_open

    from vllm_cairn.checkpoints import tensors_in

    tensors_in(file)  # It says where a truncated file ends.
    with safe_open(file, "pt"):
        pass


def _read_pickle(file: Path) -> None:
    import torch

    torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def _read_pieces(file: Path) -> None:
    import sentencepiece

    if not file.read_bytes().isascii() or not file.stat().st_size:  # tiktoken's is text.
        sentencepiece.SentencePieceProcessor(model_file=str(file))


_READERS: dict[str, Callable[[Path], object]] = {
    "tokenizer.json": _read_tokenizer,
    ".json": _json_in,
    ".safetensors": _read_safetensors,
    ".bin": _read_pickle,
    ".pt": _read_pickle,
    ".model": _read_pieces,
    ".jinja": lambda file: file.read_text("utf-8"),
    ".txt": lambda file: file.read_text("utf-8"),
}
