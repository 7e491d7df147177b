"""Attention with sinks, ALiBi, local chunks, or another layer's cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_attention() -> dict[str, type]:
    from vllm_cairn_variants._layer import VariantAttention

    return {"decoder": VariantAttention}


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    if settings.vllm_config.parallel_config.decode_context_parallel_size == 1:
        return []
    from vllm_cairn_variants._layer import RequireWholeCaches

    return [RequireWholeCaches()]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_variants._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_variants._examples import TRIALS

    return TRIALS
