"""Recurrent layers: Mamba2, Gated DeltaNet, KDA and short convolutions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl
from vllm_cairn_mamba._flags import unused_flags

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Scenario, Trial
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["mamba"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    if settings.is_recurrent:
        StartupError.raise_all(unused_flags(settings))


@hookimpl
def cairn_layers(settings: Settings) -> dict[str, type]:
    if not settings.is_recurrent:
        return {}  # Importing vLLM's layers would only delay the start.
    from vllm_cairn_mamba._vllm import REPLACEMENTS

    return REPLACEMENTS


@hookimpl
def cairn_caches() -> dict[type, type]:
    from vllm_cairn.states import StateShape
    from vllm_cairn_mamba._kind import StateKind

    return {StateShape: StateKind}


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_mamba._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_mamba._examples import TRIALS

    return TRIALS


@hookimpl
def cairn_scenarios(cards: int) -> list[Scenario]:
    from vllm_cairn_mamba._examples import SCENARIO

    return [SCENARIO] if cards == 1 else []
