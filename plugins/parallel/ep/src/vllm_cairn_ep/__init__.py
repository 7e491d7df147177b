"""Expert parallelism, and the data parallelism whose engines share their experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl
from vllm_cairn_ep._options import ExpertOptions, head_ranks, review, spreads_experts

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Scenario, Trial
    from vllm_cairn.device import Device
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.model import Model
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage


@hookimpl
def cairn_features() -> list[str]:
    return ["dp", "ep", "ep_weight_filter"]


@hookimpl
def cairn_options() -> list[type]:
    return [ExpertOptions]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    StartupError.raise_all(review(settings))


@hookimpl
def cairn_slots(settings: Settings, device: Device) -> dict[type, Callable[..., object]]:
    if not spreads_experts(settings):
        return {}
    from vllm_cairn.slots import filled
    from vllm_cairn_ep.placement import Ranks, SpreadExperts
    from vllm_cairn_moe.placement import Placement

    ranks = Ranks.of(device)
    return {Placement: lambda count: filled(SpreadExperts)(count, ranks)}


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    if head_ranks(settings) == 1:
        return []
    from vllm_cairn_ep._head import Rounds

    return [Rounds.of(worker.device)]


@hookimpl
def cairn_model_edits(settings: Settings, device: Device) -> list[ModelEdit]:
    if settings.is_draft or head_ranks(settings) == 1:
        return []
    from vllm_cairn_ep._head import Rounds, SplitHead

    return [SplitHead(Rounds.of(device))]


@hookimpl
def cairn_stages(settings: Settings, device: Device, model: Model) -> list[Stage]:
    if not spreads_experts(settings):
        return []
    from vllm_cairn_ep._head import Rounds
    from vllm_cairn_ep._stage import ExpertStage

    rounds = Rounds.of(device) if head_ranks(device.settings) > 1 else None
    stage = ExpertStage(model.module, rounds)
    # A dense draft may inherit a count of experts in its config.json, and runs no idle passes.
    return [stage] if stage.has_experts or not settings.is_draft else []


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_ep._examples import TRIALS

    return TRIALS


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_ep._examples import examples

    return examples()


@hookimpl
def cairn_scenarios(cards: int) -> list[Scenario]:
    from vllm_cairn_ep._examples import scenario

    return [scenario(cards)] if cards > 1 else []
