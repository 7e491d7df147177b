"""DeepSeek V4 and V4.1, with the drafts in their checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings

_MODELS = {
    "DeepseekV4ForCausalLM": "_model:DeepseekForCausalLM",
    "DeepseekV41ForCausalLM": "_model:DeepseekForCausalLM",
    "DeepSeekV4MTPModel": "_drafts:Predictor",
    "DSparkDraftModel": "_drafts:BlockPredictor",
    "DSparkV41DraftModel": "_drafts:BlockPredictor",
}


@hookimpl
def cairn_models() -> dict[str, str]:
    return {name: f"vllm_cairn_deepseek_v4.{where}" for name, where in _MODELS.items()}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    model = settings.vllm_config.model_config
    if model.architecture == "DeepseekV4ForConditionalGeneration":
        raise StartupError(
            "This DeepSeek V4 has a vision tower, which vllm-cairn-deepseek-v4 does not implement.",
            "Serve a checkpoint without one.",
        )
    if model.architecture not in _MODELS:
        return
    if model.enable_prompt_embeds:
        raise StartupError(
            "DeepSeek V4 looks experts or n-grams up by token, which an embedding does not name.",
            "Start without --enable-prompt-embeds.",
        )
    # vLLM makes one itself, and fills in what is None by default.
    engram = getattr(settings.vllm_config, "engram_config", None)
    defaults = vars(type(engram)()) if engram else {}
    if any(value is not None and getattr(engram, key) != value for key, value in defaults.items()):
        raise StartupError(
            "Engram's tables lie on the device, split among the tensor-parallel ranks.",
            "Start without --engram-config.",
        )
    spec: Any = settings.vllm_config.speculative_config
    if spec and spec.method in ("mtp", "dspark") and spec.draft_model_config.model == model.model:
        own = "dspark" if getattr(model.hf_text_config, "dspark_target_layer_ids", None) else "mtp"
        if spec.method != own:
            raise StartupError(
                f"{model.model} has no draft for '{spec.method}'.",
                "Choose dspark if its config.json has dspark_target_layer_ids, or else mtp.",
            )


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    config = settings.vllm_config.model_config.hf_text_config
    if config.model_type != "deepseek_v41" or not getattr(config, "engram_layer_ids", None):
        return []
    from vllm_cairn_deepseek_v4._engram import Lookback

    return [Lookback(worker, config.engram_max_ngram_size)]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_deepseek_v4._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_deepseek_v4._examples import TRIALS

    return TRIALS
