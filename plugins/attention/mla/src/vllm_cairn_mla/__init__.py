"""Multi-head latent attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["mla"]


@hookimpl
def cairn_layers(settings: Settings) -> dict[str, type]:
    if not settings.vllm_config.model_config.use_mla:
        return {}
    if settings.vllm_config.model_config.using_transformers_backend():
        from vllm_cairn_mla._backend import Attention

        return {"MLAAttention": Attention}
    from vllm_cairn_mla._vllm import Wrapper

    return {"MultiHeadLatentAttentionWrapper": Wrapper}


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    model = settings.vllm_config.model_config
    if not (model.use_mla and model.using_transformers_backend()):
        return []
    from vllm_cairn_mla._backend import SwapAttention

    return [SwapAttention(settings)]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_mla._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_mla._examples import TRIALS

    return TRIALS
