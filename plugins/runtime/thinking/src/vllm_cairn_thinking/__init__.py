"""A limit on the tokens that a model may think for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.sampling import LogitsFilter
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["thinking_budget"]


@hookimpl
def cairn_logits_filters(settings: Settings, device: Device) -> list[LogitsFilter]:
    reasoning = settings.vllm_config.reasoning_config
    if reasoning is None or not reasoning.enabled:  # vLLM then refuses each budget.
        return []
    from vllm_cairn_thinking._budget import ThinkingBudget

    return [ThinkingBudget(device)]
