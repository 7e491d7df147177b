"""Models whose decoder attends to an encoder's output."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings


def _has_encoder(settings: Settings) -> bool:
    return bool(settings.vllm_config.model_config.is_encoder_decoder)


@hookimpl
def cairn_features() -> list[str]:
    return ["encoder_decoder"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    from vllm_cairn_encoder_decoder._refusals import review

    StartupError.raise_all(review(settings) if _has_encoder(settings) else ())


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    if not _has_encoder(settings):
        return []
    from vllm_cairn_encoder_decoder._feeding import RequireWholeSteps

    return [RequireWholeSteps()]


@hookimpl
def cairn_attention() -> dict[str, type]:
    from vllm_cairn_encoder_decoder._attention import CrossAttention

    return {"encoder_decoder": CrossAttention}


@hookimpl
def cairn_caches() -> dict[type, type]:
    from vllm_cairn_encoder_decoder._cache import CrossCache, CrossKind

    return {CrossCache: CrossKind}


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    if not _has_encoder(settings):
        return []
    from vllm_cairn_encoder_decoder._feeding import EncoderOutputs

    return [EncoderOutputs(worker)]
