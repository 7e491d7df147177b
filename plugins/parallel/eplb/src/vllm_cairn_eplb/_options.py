"""vllm-ascend's `eplb_config`, and merging it into vLLM's settings of that name."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import attrs
from attrs.validators import ge, optional

from vllm_cairn import StartupError

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.eplb")
_WINDOW, _REST = 600, 50  # vllm-ascend's defaults, in steps.

Phase = Literal["all", "prefill", "decode"]


@attrs.frozen
class Balancing:
    """What is None follows vLLM's flags."""

    dynamic_eplb: bool | None = None
    num_redundant_experts: int | None = attrs.field(default=None, validator=optional(ge(0)))
    expert_heat_collection_interval: int | None = attrs.field(
        default=None, validator=optional(ge(1))
    )
    algorithm_execution_interval: int | None = attrs.field(default=None, validator=optional(ge(0)))
    expert_map_path: str | None = None
    expert_map_record_path: str | None = None
    eplb_heat_collection_stage: Phase = "all"
    load_collection_phase: Phase = "all"
    eplb_policy_type: Literal[0, 1, 2, 3] | None = None

    @property
    def phases(self) -> set[Phase]:
        """The kinds of rows to which counting is limited. The two keys mean the same."""
        return {self.eplb_heat_collection_stage, self.load_collection_phase} - {"all"}


@attrs.frozen
class BalanceOptions:
    eplb_config: Balancing = Balancing()


def is_balanced(settings: Settings) -> bool:
    config: Any = settings.vllm_config
    wanted = not settings.is_draft or config.speculative_config.draft_enable_eplb
    return bool(config.parallel_config.enable_eplb and config.model_config.is_moe and wanted)


def settle(settings: Settings) -> None:
    """Afterwards vLLM's settings have the sizes, and `dynamic_eplb` says whether experts move."""
    config: Any = settings.vllm_config
    parallel, given = config.parallel_config, settings.options(BalanceOptions).eplb_config
    theirs = parallel.eplb_config
    moves = given.dynamic_eplb
    if moves is None:
        moves = parallel.enable_eplb and getattr(theirs, "rebalance", True)
    moves = bool(moves or given.expert_map_record_path)
    if not (moves or parallel.enable_eplb or given.expert_map_path):
        untouched = type(theirs)(num_redundant_experts=0)
        if given.num_redundant_experts or given.phases or theirs != untouched:
            _log.warning("eplb_config has no effect: it needs --enable-eplb or dynamic_eplb.")
        return
    StartupError.raise_all(_faults(config, given))
    _warn_of_idle_fields(theirs, given)

    window, rest = _WINDOW, _REST
    if parallel.enable_eplb:
        window = min(theirs.window_size, theirs.step_interval)
        rest = theirs.step_interval - window
    theirs.window_size = given.expert_heat_collection_interval or window
    if given.algorithm_execution_interval is not None:
        rest = given.algorithm_execution_interval
    theirs.step_interval = theirs.window_size + rest
    theirs.num_redundant_experts = _spares(settings, given)
    parallel.enable_eplb = True
    own = config.additional_config.get("eplb_config", {}) | {"dynamic_eplb": moves}
    config.additional_config = config.additional_config | {"eplb_config": own}


def ranks_of(parallel: Any) -> int:
    """How many share the experts of a layer."""
    in_engine = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    return int(in_engine * parallel.data_parallel_size)


def _faults(config: Any, given: Balancing) -> Iterator[StartupError]:
    parallel, without = config.parallel_config, "start without --enable-eplb and eplb_config"
    if not config.model_config.is_moe:
        yield StartupError("The model has no experts to balance.", f"{without.capitalize()}.")
    elif not parallel.enable_expert_parallel or ranks_of(parallel) == 1:
        yield StartupError(
            "Balancing moves whole experts between ranks, and here no rank has its own.",
            f"Give --enable-expert-parallel and several ranks, or {without}.",
        )
    if config.lora_config:
        yield StartupError(
            "An adapter's matrices would not follow the experts that balancing moves.",
            f"Start without --enable-lora, or {without}.",
        )
    if (policy := parallel.eplb_config.policy) not in (None, "default"):
        yield StartupError(f"--eplb-config has the policy '{policy}'.", "Choose 'default'.")
    if len(given.phases) > 1:
        yield StartupError(
            "eplb_heat_collection_stage and load_collection_phase contradict each other.",
            "Give only one of them.",
        )
    if given.expert_map_path and getattr(parallel.eplb_config, "initial_placement", None):
        yield StartupError(
            "Both expert_map_path and initial_placement say where experts start.",
            "Give only one of them.",
        )
    if name := given.expert_map_record_path:
        path = Path(name).absolute()
        folder = next(each for each in path.parents if os.access(each, os.F_OK))
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)) or path.is_dir():
            yield StartupError(
                f"expert_map_record_path is '{name}', where no file can be written.",
                "Name a file in a folder that this user may write to.",
            )


def _warn_of_idle_fields(theirs: Any, given: Balancing) -> None:
    if given.eplb_policy_type is not None:
        _log.warning("eplb_policy_type has no effect: vLLM's policy places the experts.")
    for name in "communicator", "enable_migration_batching":
        if getattr(theirs, name):
            _log.warning("%s has no effect: experts move by the device's all-to-all.", name)


def _spares(settings: Settings, given: Balancing) -> int:
    from vllm_cairn_eplb._maps import starting_map

    config: Any = settings.vllm_config
    parallel, experts = config.parallel_config, config.model_config.get_num_experts()
    ranks, spares = ranks_of(parallel), given.num_redundant_experts
    if start := starting_map(settings):
        mapped = len(start.layers[0]) - experts
        spares = spares or parallel.eplb_config.num_redundant_experts
        if spares not in (0, -experts % ranks, mapped):  # The first two are defaults.
            raise StartupError(
                f"num_redundant_experts is {spares}, but {start.path} has {mapped}.",
                "Leave num_redundant_experts out.",
            )
        return int(mapped)
    if spares is None:
        spares = parallel.eplb_config.num_redundant_experts or -experts % ranks
    nearest = min(spares + -(experts + spares) % ranks, experts * (ranks - 1))
    if spares != nearest:
        raise StartupError(
            f"num_redundant_experts is {spares}, but {ranks} ranks must each hold the same number "
            f"of experts, and at most the model's {experts}.",
            f"The nearest that works is {nearest}.",
        )
    return int(spares)
