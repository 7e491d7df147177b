"""Speculative decoding: what all drafters have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl
from vllm_cairn_verify._options import DraftOptions, review

if TYPE_CHECKING:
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
def cairn_runner(parts: RunnerParts) -> Runner | None:
    if not parts.device.settings.vllm_config.speculative_config:
        return None
    from vllm_cairn_verify._runner import VerifyingRunner

    return VerifyingRunner(parts)
