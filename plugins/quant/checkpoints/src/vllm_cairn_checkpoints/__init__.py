"""Checkpoints that describe how each of their layers is quantized."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_checkpoints._names import METHODS

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return {method: f"{__name__}._methods:{name}" for method, name in METHODS.items()}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    from vllm_cairn_checkpoints._methods import review

    review(settings)
