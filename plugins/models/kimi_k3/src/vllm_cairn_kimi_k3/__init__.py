"""Kimi K3, and Kimi Linear."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_models() -> dict[str, str]:
    return {
        "KimiLinearForCausalLM": "vllm_cairn_kimi_k3._model:KimiForCausalLM",
        "KimiK3ForConditionalGeneration": "vllm_cairn_kimi_k3._with_images:KimiWithImages",
    }


@hookimpl
def cairn_configure(settings: Settings) -> None:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    model = settings.vllm_config.model_config
    text = model.hf_text_config
    if text.model_type != "kimi_linear" or getattr(text, "mla_use_nope", True):
        return
    # vLLM's class of configuration takes a missing key for false.
    written = get_hf_file_to_dict("config.json", model.model, model.revision) or {}
    if written.get("text_config", written).get("mla_use_nope") is False:
        raise StartupError(
            "mla_use_nope is false, but Kimi's latent attention is never rotated.",
            "Check the model's config.json.",
        )


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_kimi_k3._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_kimi_k3._examples import TRIALS

    return TRIALS
