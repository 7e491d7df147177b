"""Mixture-of-experts layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_moe._configs import complete_routing

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import WeightTransform
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["moe"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    complete_routing(settings.vllm_config.model_config.hf_text_config)
    if spec := settings.vllm_config.speculative_config:
        complete_routing(spec.draft_model_config.hf_text_config)


@hookimpl
def cairn_layers(settings: Settings) -> dict[str, type]:
    if not (model := settings.vllm_config.model_config).is_moe:
        return {}  # Importing vLLM's layers would only delay the start.
    from vllm_cairn_moe._vllm import REPLACEMENTS

    if not model.using_transformers_backend():
        return REPLACEMENTS
    from vllm_cairn_moe import _backend

    return REPLACEMENTS | _backend.REPLACEMENTS


@hookimpl
def cairn_weight_transforms(settings: Settings) -> list[WeightTransform]:
    if not settings.vllm_config.model_config.is_moe:
        return []
    from vllm_cairn_moe._stacks import DeliverStacks

    return [DeliverStacks()]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_moe._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_moe._examples import TRIALS

    return TRIALS
