"""A folder that stands for a checkpoint, without its weights."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from vllm_cairn import StartupError

FLOATS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

_SMALL_FILES = ["*.jinja", "*.json", "*.model", "*.py", "*.txt"]
_DESCRIPTION = "quant_model_description.json"
_QUANTIZED_FILES = _DESCRIPTION, "hf_quant_config.json", "quantize_config.json"
_TOKENIZERS = "tokenizer.json", "tokenizer_config.json"
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"bits": 4, "group_size": 128, "zero_point": True},
    "gptq": {"bits": 4, "group_size": 128, "desc_act": False, "sym": True},
}
_BITS = re.compile(r"w(\d+)a(\d+)")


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


def lacks_its_code(folder: Path) -> bool:
    """Whether config.json names a configuration class in a file that is not beside it."""
    named = str((read_config(folder).get("auto_map") or {}).get("AutoConfig", ""))
    return bool(named) and not (folder / f"{named.partition('.')[0]}.py").exists()


def stand_in(source: Path, target: Path, weights: str | None, method: str | None) -> Path:
    """Make `target` the model in `source`, as `weights` if given, and without code that it lacks.

    `method` is the user's --quantization.
    """
    config, left_out = read_config(source), ("config.json", *(_QUANTIZED_FILES if weights else ()))
    target.mkdir()
    for file in source.iterdir():
        is_small = any(map(file.match, _SMALL_FILES)) and not file.match("*.index.json")
        if (is_small or file.is_dir()) and file.name not in left_out:
            (target / file.name).symlink_to(file.resolve())
    for part in _parts(config) if lacks_its_code(source) else ():
        part.pop("auto_map", None)
    if weights:
        _declare(config, weights, method, target)
    (target / "config.json").write_text(json.dumps(config))
    return target


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, *(part for part in config.values() if isinstance(part, dict))]


def _declare(config: dict[str, Any], weights: str, method: str | None, target: Path) -> None:
    for part in _parts(config):
        for key in "quantization_config", "compression_config":
            part.pop(key, None)
        for key in part.keys() & {"dtype", "torch_dtype"} if weights in FLOATS else ():
            part[key] = FLOATS[weights]

    if weights in FLOATS:
        config.setdefault("dtype", FLOATS[weights])
    elif not (bits := _BITS.fullmatch(weights)):
        config["quantization_config"] = {"quant_method": weights, **_AS_PUBLISHED.get(weights, {})}
    elif method == "compressed-tensors":
        config["quantization_config"] = _compressed_tensors(int(bits[1]), int(bits[2]))
    else:  # ModelSlim's, which is how models are published for Ascend.
        label = weights.upper() + "_DYNAMIC" * (bits[2] != "16")
        (target / _DESCRIPTION).write_text(json.dumps({"layers.*.weight": label}))


def _compressed_tensors(weights: int, inputs: int) -> dict[str, Any]:
    by_token = {"num_bits": inputs, "strategy": "token", "dynamic": True}
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": weights, "strategy": "channel"},
        "input_activations": None if inputs == 16 else by_token,
    }
    storage = "int-quantized" if weights == 8 else "pack-quantized"
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"0": group}}
