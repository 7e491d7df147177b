"""A folder that stands for a checkpoint, without its weights."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from vllm_cairn import StartupError
from vllm_cairn_planner._weights import Declaration

_SMALL_FILES = ["*.jinja", "*.json", "*.model", "*.py", "*.txt"]
_DESCRIPTION = "quant_model_description.json"
_QUANTIZED_FILES = _DESCRIPTION, "hf_quant_config.json", "quant_config.json", "quantize_config.json"
_QUANTIZED_KEYS = "quantization_config", "compression_config"
_TOKENIZERS = "tokenizer.json", "tokenizer_config.json"


def folder_of(model: str, revision: str | None, token: Any) -> Path:
    """A hub's model is downloaded, all but its weights, unless the cache has its config.json."""
    if Path(model).is_dir():
        return Path(model)
    if Path(model).name == "config.json" and Path(model).is_file():
        return Path(model).parent
    try:
        if mirrored := maybe_download_from_modelscope(model, revision, allow_patterns=_SMALL_FILES):
            return Path(mirrored)
        if isinstance(file := try_to_load_from_cache(model, "config.json", revision=revision), str):
            return Path(file).parent
        wanted = {"revision": revision, "token": token, "allow_patterns": _SMALL_FILES}
        return Path(snapshot_download(model, **wanted))
    except (OSError, ValueError) as error:
        raise StartupError(
            f"{model} is no folder, and the hub does not give it: {str(error).splitlines()[0]}",
            "Name a folder that has the model's config.json.",
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    """As transformers reads it, so that the plan refuses what a start would."""
    file = folder / "config.json"
    try:
        config = json.loads(file.read_text("utf-8"))
        if not isinstance(config, dict):
            raise ValueError("it does not hold a JSON object")
        if not isinstance(config.get("auto_map") or {}, dict):
            raise ValueError("its auto_map is no JSON object")
    except (OSError, ValueError) as error:
        remedy = "Download or copy the file again, or save it as plain UTF-8."
        raise StartupError(f"{file} cannot be read: {error}.", remedy) from None
    return config


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZERS)


def is_quantized(folder: Path) -> bool:
    declared = (part.get(key) for part in _parts(read_config(folder)) for key in _QUANTIZED_KEYS)
    return any(declared) or any((folder / name).exists() for name in _QUANTIZED_FILES)


def lacks_its_code(folder: Path) -> bool:
    """Whether config.json names a configuration class in a file that is not beside it."""
    named = str((read_config(folder).get("auto_map") or {}).get("AutoConfig", ""))
    return bool(named) and not (folder / f"{named.partition('.')[0]}.py").exists()


def stand_in(source: Path, target: Path, weights: Declaration | None) -> Path:
    """Make `target` the model in `source`, as `weights` if given, without code that it lacks."""
    config, left_out = read_config(source), ("config.json", *(_QUANTIZED_FILES if weights else ()))
    target.mkdir()
    for file in source.iterdir():
        is_small = any(map(file.match, _SMALL_FILES)) and not file.match("*.index.json")
        if (is_small or file.is_dir()) and file.name not in left_out:
            (target / file.name).symlink_to(file.resolve())
    for part in _parts(config) if lacks_its_code(source) else ():
        part.pop("auto_map", None)
    if weights:
        _declare(config, weights, target)
    (target / "config.json").write_text(json.dumps(config))
    return target


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, *(part for part in config.values() if isinstance(part, dict))]


def _declare(config: dict[str, Any], weights: Declaration, target: Path) -> None:
    for part in _parts(config):
        for key in _QUANTIZED_KEYS:
            part.pop(key, None)
        for key in part.keys() & {"dtype", "torch_dtype"} if weights.dtype else ():
            part[key] = weights.dtype

    if weights.dtype:
        config.setdefault("dtype", weights.dtype)
    if weights.quantization_config:
        config["quantization_config"] = weights.quantization_config
    if weights.description:
        (target / _DESCRIPTION).write_text(json.dumps(weights.description))
