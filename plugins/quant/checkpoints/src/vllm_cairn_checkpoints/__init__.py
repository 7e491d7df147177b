"""Checkpoints that describe how each of their layers is quantized."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl
from vllm_cairn_checkpoints.names import registered

if TYPE_CHECKING:
    from vllm_cairn.loading import ModelEdit, WeightTransform
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return registered("ascend", "compressed-tensors")


@hookimpl
def cairn_configure(settings: Settings) -> None:
    from vllm_cairn_checkpoints import _rotation, _settling

    _settling.review(settings)
    StartupError.raise_all(_rotation.review(settings))


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    if (model := settings.vllm_config.model_config).quantization != "ascend":
        return []
    from vllm_cairn_checkpoints._rotation import AnnounceRotation, is_rotated
    from vllm_cairn_checkpoints.descriptions import description

    entries = description(model)
    return [AnnounceRotation(settings, entries)] if is_rotated(entries) else []


@hookimpl
def cairn_weight_transforms(settings: Settings) -> list[WeightTransform]:
    config = settings.vllm_config
    if config.model_config.quantization != "ascend" or config.load_config.load_format == "dummy":
        return []
    from vllm_cairn_checkpoints._biases import ReceiveBiases
    from vllm_cairn_checkpoints._leftovers import SortOutLeftovers

    return [SortOutLeftovers(settings.is_draft), ReceiveBiases()]
