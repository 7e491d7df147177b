"""Attention with sinks, ALiBi, local chunks, another layer's cache, or bidirectional spans."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_configure(settings: Settings) -> None:
    if settings.vllm_config.model_config.is_mm_prefix_lm:
        from vllm_cairn_variants._span_settings import keep_spans_whole

        keep_spans_whole(settings.vllm_config)


@hookimpl
def cairn_scheduler_mixins(settings: Settings) -> list[str]:
    has_spans = settings.vllm_config.model_config.is_mm_prefix_lm
    return [f"{__name__}._scheduler:RefusingLongItems"] if has_spans else []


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
def cairn_services(worker: Worker) -> list[Service]:
    from vllm_cairn_variants._cuts import FailingCutSpans

    return [FailingCutSpans(worker)]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_variants._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_variants._examples import TRIALS

    return TRIALS
