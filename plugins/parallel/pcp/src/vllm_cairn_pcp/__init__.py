"""Prefill context parallelism."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.model import Model
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage


@hookimpl
def cairn_features() -> list[str]:
    return ["pcp"]


@hookimpl
def cairn_stages(settings: Settings, device: Device, model: Model) -> list[Stage]:
    if settings.vllm_config.parallel_config.prefill_context_parallel_size == 1:
        return []
    from vllm_cairn_pcp._stage import ContextStage

    return [ContextStage(device, model.has_head)]
