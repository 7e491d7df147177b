"""Drafts that a small model makes one token at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Scenario
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_drafters() -> dict[str, str]:
    classes = {
        "eagle": "EagleDrafter",
        "eagle3": "Eagle3Drafter",
        "mtp": "MtpDrafter",
        "draft_model": "ModelDrafter",
    }
    return {method: f"vllm_cairn_eagle._drafters:{name}" for method, name in classes.items()}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    config: Any = settings.vllm_config
    if not (spec := config.speculative_config):
        return
    if spec.method == "mtp":
        if spec.draft_model_config.architectures == config.model_config.architectures:
            raise StartupError(  # The whole model would load a second time, as its own draft.
                f"vLLM has no class for an MTP layer of {config.model_config.architectures[0]}.",
                "Choose another speculative method, such as suffix.",
            )
        layers = getattr(spec.draft_model_config.hf_config, "n_predict", None)
        if layers not in (None, 1):  # vLLM's classes take a missing count for 1.
            raise StartupError(
                f"MTP needs exactly one such layer, but the model's config.json has {layers}.",
                "Choose another speculative method, such as suffix.",
            )


@hookimpl
def cairn_scenarios(cards: int) -> list[Scenario]:
    from vllm_cairn.checks import Scenario

    def drafting_for_itself(folder: str) -> dict[str, Any]:
        drafts = {"method": "draft_model", "model": folder, "num_speculative_tokens": 3}
        return {"speculative_config": drafts}

    scenario = Scenario("drafts", "drafts_accepted", arguments=drafting_for_itself)
    return [scenario] if cards == 1 else []
