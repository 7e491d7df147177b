"""PEFT's LoRA adapters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.device import Device
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings

_LACKING = (
    "enable_moe_shared_loras",
    "enable_tower_connector_lora",
    "fully_sharded_loras",
    "max_lora_cls_labels",
    "specialize_active_lora",
)


@hookimpl
def cairn_features() -> list[str]:
    return ["lora"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    if (lora := settings.vllm_config.lora_config) is None:
        return
    lacking = [name for name in _LACKING if getattr(lora, name, None)]
    if lora.lora_dtype != settings.dtype:
        lacking.append("a lora_dtype other than the model's")
    names_experts = lora.max_expert_lora_rank or "experts" in (lora.target_modules or ())
    config = settings.vllm_config
    if (
        names_experts
        and config.model_config.is_moe
        and config.parallel_config.data_parallel_size > 1
    ):
        lacking.append("adapters for experts beside --data-parallel-size")
    StartupError.raise_all(
        StartupError(f"vllm-cairn-lora does not implement {each}.", "Start without it.")
        for each in lacking
    )


@hookimpl
def cairn_model_edits(settings: Settings, device: Device) -> list[ModelEdit]:
    if settings.vllm_config.lora_config is None or settings.is_draft:
        return []
    from vllm_cairn_lora._layers import AddLoraSlices

    return [AddLoraSlices(device)]


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    if settings.vllm_config.lora_config is None:
        return []
    from vllm_cairn_lora._manager import LoraManager

    return [LoraManager(worker)]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_lora._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_lora._examples import TRIALS

    return TRIALS
