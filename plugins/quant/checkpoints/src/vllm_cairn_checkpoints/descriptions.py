"""ModelSlim's description file, for plugins that act on more of it than the linear layers."""

from typing import Any

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from vllm_cairn import StartupError
from vllm_cairn_checkpoints._schemes import INCOMPLETE, json_object

__all__ = ["DESCRIPTION", "description"]

DESCRIPTION = "quant_model_description.json"


def description(model: Any) -> dict[str, Any]:
    """The entries for vLLM's `ModelConfig`, or none if ModelSlim did not write that checkpoint."""
    if not file_or_path_exists(model.model, DESCRIPTION, model.revision):
        return {}
    file = f"{model.model}/{DESCRIPTION}"
    try:
        return json_object(file, get_hf_file_bytes(DESCRIPTION, model.model, model.revision))
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error}.", INCOMPLETE) from None
