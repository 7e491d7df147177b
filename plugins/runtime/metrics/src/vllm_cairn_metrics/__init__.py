"""Cairn's series on vLLM's /metrics."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import Series, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.services import Service


@hookimpl
def cairn_middleware() -> list[str]:
    return ["vllm_cairn_metrics._endpoint:Middleware"]


@hookimpl
def cairn_services() -> list[Service]:
    from vllm_cairn_metrics._timer import StepTimer

    return [StepTimer()]


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series("steps", "Steps that had tokens."),
        Series("step_host_seconds", "Time from a step's start until all its work was launched."),
    ]
