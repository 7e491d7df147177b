"""ModelSlim's description, for plugins that act on more of it than the linear layers."""

from pathlib import Path
from typing import Any

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from vllm_cairn import StartupError
from vllm_cairn_checkpoints._schemes import INCOMPLETE, json_object

__all__ = ["DESCRIPTION", "description", "description_file"]

DESCRIPTION = "quant_model_description.json"

_CONFIG = "config.json"
_OLDER = "quant_model_description_*.json"  # The rest of the name is the scheme's.


def description_file(model: Any) -> str | None:
    """The name of the file with the description, for vLLM's `ModelConfig`."""
    if file_or_path_exists(model.model, DESCRIPTION, model.revision):
        return DESCRIPTION
    older = sorted(file.name for file in Path(model.model).glob(_OLDER))
    if len(older) > 1:
        raise StartupError(
            f"{model.model} has several descriptions: {' and '.join(older)}.",
            f"Rename the one that belongs to its weights to {DESCRIPTION}.",
        )
    return older[0] if older else _CONFIG if pasted(model) else None


def description(model: Any) -> dict[str, Any]:
    """The entries for vLLM's `ModelConfig`, or none if ModelSlim did not write that checkpoint."""
    if (name := description_file(model)) in (None, _CONFIG):
        return _unprefixed(pasted(model))
    file = f"{model.model}/{name}"
    try:
        entries = json_object(file, get_hf_file_bytes(name, model.model, model.revision))
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error}.", INCOMPLETE) from None
    if not entries:
        raise StartupError(f"{file} has no entries.", INCOMPLETE)
    return _unprefixed(entries)


def pasted(model: Any) -> dict[str, Any]:
    """A description in config.json, where early releases of vllm-ascend wanted it."""
    config: dict[str, Any] = model.model_arch_config.quantization_config or {}
    labels = (label for name, label in config.items() if name.endswith(".weight"))
    return config if any(isinstance(label, str) for label in labels) else {}


def _unprefixed(entries: dict[str, Any]) -> dict[str, Any]:
    """Where it quantizes one part of a model, ModelSlim puts the part's name before every key."""
    part = next((key for key in entries if key.endswith(".model_quant_type")), "").rpartition(".")[
        0
    ]
    own = (key.rpartition(".") for key in entries) if part else ()
    return {last: entries[f"{part}.{last}"] for home, _, last in own if home == part} | entries
