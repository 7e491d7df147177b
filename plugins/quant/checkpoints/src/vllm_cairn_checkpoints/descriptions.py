"""ModelSlim's description file, for plugins that act on more of it than the linear layers."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from vllm_cairn import StartupError
from vllm_cairn_checkpoints._schemes import INCOMPLETE

__all__ = ["DESCRIPTION", "description", "description_in"]

DESCRIPTION = "quant_model_description.json"


def description(model: Any) -> dict[str, Any]:
    """The entries for vLLM's `ModelConfig`, or none if ModelSlim did not write that checkpoint."""
    if not file_or_path_exists(model.model, DESCRIPTION, model.revision):
        return {}
    read = partial(get_hf_file_bytes, DESCRIPTION, model.model, model.revision)
    return _entries(Path(model.model, DESCRIPTION), read)


def description_in(file: Path) -> dict[str, Any]:
    """The entries of such a file. Those of tensors have a dot in their keys."""
    return _entries(file, file.read_bytes)


def _entries(file: Path, read: Callable[[], bytes | None]) -> dict[str, Any]:
    try:
        entries = json.loads(read() or b"")  # Given bytes, it skips a byte-order mark.
    except (OSError, ValueError) as error:
        raise StartupError(f"{file} cannot be read as JSON: {error}.", INCOMPLETE) from None
    if not isinstance(entries, dict):
        raise StartupError(f"{file} is not a JSON object of tensors and schemes.", INCOMPLETE)
    return entries
