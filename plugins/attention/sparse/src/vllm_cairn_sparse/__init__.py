"""Attention over the tokens that a lightning indexer selects."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["sparse"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    model = settings.vllm_config.model_config
    is_known = model.hf_text_config.model_type in ("deepseek_v32", "deepseek_v4", "deepseek_v41")
    is_a_plugins = model.architecture in settings.plugins.roles("cairn_models", "model '{}'")
    if getattr(model.hf_text_config, "index_topk", None) and not (is_known or is_a_plugins):
        raise StartupError(
            "The model has a kind of sparse attention that vllm-cairn-sparse does not implement.",
            "Serve another model.",
        )


@hookimpl
def cairn_caches() -> dict[type, type]:
    from vllm_cairn_sparse._kind import SparseKind
    from vllm_cairn_sparse.caches import SparseCache

    return {SparseCache: SparseKind}


@hookimpl
def cairn_layers(settings: Settings) -> dict[str, type]:
    if not settings.is_sparse:
        return {}
    from vllm_cairn_sparse._latent import Unused

    return {"SparseAttnIndexer": Unused}


@hookimpl
def cairn_slots(settings: Settings) -> dict[type, type]:
    if not settings.is_sparse:
        return {}
    from vllm_cairn_mla.attention import SelectiveAttention
    from vllm_cairn_sparse._latent import IndexedAttention

    return {SelectiveAttention: IndexedAttention}


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_sparse._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_sparse._examples import TRIALS

    return TRIALS
