"""Speculative decoding: what all drafters have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import Series, StartupError, hookimpl
from vllm_cairn_verify._options import DraftOptions, review

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit, Tensors
    from vllm_cairn.runner import Runner, RunnerParts
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["spec_decode"]


@hookimpl
def cairn_options() -> list[type]:
    return [DraftOptions]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    StartupError.raise_all(review(settings))


@hookimpl
def cairn_scheduler_mixins(settings: Settings) -> list[str]:
    config = settings.vllm_config
    is_piped = config.speculative_config and config.parallel_config.pipeline_parallel_size > 1
    needed = is_piped and not config.scheduler_config.async_scheduling
    return [f"{__name__}._scheduler:HoldingDrafts"] if needed else []


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    if settings.is_draft or not settings.vllm_config.speculative_config:
        return []
    from vllm_cairn_verify._taps import TapModel
    from vllm_cairn_verify._workshop import drafter_class

    taps = drafter_class(settings).taps(settings)
    depth = settings.vllm_config.model_config.get_total_num_hidden_layers()
    return [TapModel(taps, depth)] if taps.layers else []


@hookimpl
def cairn_draft_parts(parts: RunnerParts, weights: Tensors | None) -> RunnerParts | None:
    if not (parts.device.settings.vllm_config.speculative_config and parts.target.model.has_head):
        return None
    from vllm_cairn_verify._workshop import with_drafter

    return with_drafter(parts, weights)


@hookimpl
def cairn_runner(parts: RunnerParts) -> Runner | None:
    if not parts.device.settings.vllm_config.speculative_config:
        return None
    from vllm_cairn_verify._runner import VerifyingRunner

    return VerifyingRunner(parts)


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_verify._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_verify._examples import TRIALS

    return TRIALS


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series("drafts_verified", "Draft tokens that the model checked."),
        Series("drafts_accepted", "Draft tokens that the model accepted."),
    ]
