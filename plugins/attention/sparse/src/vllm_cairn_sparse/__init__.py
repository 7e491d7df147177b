"""Attention over the tokens that a lightning indexer selects."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_sparse._options import SparseOptions, splits_tokens

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit, WeightTransform
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["sparse"]


@hookimpl
def cairn_options() -> list[type]:
    return [SparseOptions]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    if settings.options(SparseOptions).enable_dsa_cp and not splits_tokens(settings):
        logging.getLogger("vllm.cairn.sparse").warning(
            "enable_dsa_cp has no effect: it needs a lightning indexer, and "
            "--tensor-parallel-size above 1."
        )
    if settings.is_sparse:
        from vllm_cairn_sparse._configs import review

        review(settings)


@hookimpl
def cairn_caches() -> dict[type, type]:
    from vllm_cairn_sparse._kind import BlockKind, SparseKind
    from vllm_cairn_sparse.caches import BlockCache, SparseCache

    return {BlockCache: BlockKind, SparseCache: SparseKind}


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
def cairn_weight_transforms(settings: Settings) -> list[WeightTransform]:
    if not settings.is_sparse:
        return []
    from vllm_cairn_sparse._reuse import PassOverIdleIndexers

    return [PassOverIdleIndexers()]


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    if not settings.is_sparse or settings.is_draft:
        return []
    from vllm_cairn_sparse._reuse import CarrySelection

    return [CarrySelection()]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_sparse._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_sparse._examples import TRIALS

    return TRIALS
