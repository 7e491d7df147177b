"""Sequence parallelism, FlashComm2, and matrix products that are fused with their exchanges."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_sp._options import SequenceOptions, in_force, review

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Scenario, Trial
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage


@hookimpl
def cairn_options() -> list[type]:
    return [SequenceOptions]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    review(settings)


@hookimpl
def cairn_slots(settings: Settings) -> dict[type, Callable[..., object]]:
    if not in_force(settings).enable_flashcomm1:
        return {}
    from vllm.distributed import get_tp_group

    from vllm_cairn.collectives import TokenShards

    return {TokenShards: lambda: TokenShards.of(get_tp_group())}


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    if in_force(settings) == SequenceOptions():
        return []
    from vllm_cairn_sp._edit import SequenceEdit

    return [SequenceEdit(settings)]


@hookimpl
def cairn_stages(settings: Settings) -> list[Stage]:
    if not in_force(settings).enable_flashcomm1:
        return []
    from vllm_cairn_sp._stage import SequenceStage

    return [SequenceStage(settings)]


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_sp._examples import TRIALS

    return TRIALS


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_sp._examples import examples

    return examples()


@hookimpl
def cairn_scenarios(cards: int) -> list[Scenario]:
    from vllm_cairn_sp._examples import SCENARIO

    return [SCENARIO] if cards > 1 else []
