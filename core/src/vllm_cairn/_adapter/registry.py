"""The model classes that core itself registers."""

import logging
import re
from importlib.resources import files
from typing import Any

from torch import nn
from vllm.model_executor.models.registry import _VLLM_MODELS, ModelRegistry

from vllm_cairn._adapter.model_faults import refusal_for
from vllm_cairn._compose.composition import catalogue
from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings

_ABSENT = f"{__name__}:AbsentModel"


class AbsentModel(nn.Module):
    """Passes vLLM's inspection, which its own class might fail before a plugin could be named."""

    supports_pp = supports_lora = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        raise NotImplementedError("its plugin is absent")

    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any = None) -> None:
        """vLLM goes by these names."""

    embed_input_ids = compute_logits = make_empty_intermediate_tensors = forward


def default_models() -> dict[str, str]:
    """Stand-ins, and vLLM's own classes where it would prefer its Transformers backend to them.

    There, rotary embedding and the residual sums are plain torch calls that no kernel can replace.
    """
    models = dict.fromkeys(catalogue()["models"], _ABSENT)
    for architecture, (module, _) in _VLLM_MODELS.items():
        if module == "transformers" and (named := re.fullmatch(r"(\w+)ForCausalLM", architecture)):
            source = files("vllm.model_executor.models") / f"{named[1].lower()}.py"
            if source.is_file() and f"\nclass {architecture}(" in source.read_text("utf-8"):
                models[architecture] = (
                    f"vllm.model_executor.models.{named[1].lower()}:{architecture}"
                )
    return models


def _refuse_failed_imports(record: logging.LogRecord) -> bool:
    """vLLM only logs why it could not inspect a class, from another process."""
    if str(record.msg).startswith("Error in inspecting") and isinstance(record.args, tuple):
        try:
            ModelRegistry.models[str(record.args[0])].load_model_cls()
        except Exception as error:
            if refusal := refusal_for(error):
                raise refusal from None
    return True


logging.getLogger(ModelRegistry.__module__).addFilter(_refuse_failed_imports)


def review(settings: Settings) -> None:
    architecture = settings.vllm_config.model_config.architecture
    if settings.plugins.classes("cairn_models").get(architecture) == _ABSENT:
        raise StartupError(
            f"No plugin in use provides the architecture {architecture}.",
            f"{settings.plugins.hint('models', architecture)} Or serve another model.",
        )
