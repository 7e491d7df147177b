"""The plugin's key in `--additional-config`, and vLLM's flags for experts."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final, Literal

import attrs

from vllm_cairn import StartupError

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.ep")

# With its default backend, vLLM's models shard tokens by themselves where TP, DP and EP meet.
# They do not with this one. Tokens are then sharded by enable_flashcomm1, or not at all.
# Only its name is used. "naive" would not last: vLLM replaces it whenever it copies its settings.
_WITHOUT_VLLMS_SHARDING: Final = "flashinfer_all2allv"


@attrs.frozen
class ExpertOptions:
    expert_exchange: Literal["auto", "all_gather", "all_to_all"] = "auto"


def spreads_experts(settings: Settings) -> bool:
    """Without `--enable-expert-parallel`, data-parallel engines still share slices of them."""
    config = settings.vllm_config
    parallel = config.parallel_config
    wanted = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    return bool(config.model_config.is_moe and wanted and _ranks(settings) > 1)


def review(settings: Settings) -> Iterator[StartupError]:
    model, parallel = settings.vllm_config.model_config, settings.vllm_config.parallel_config
    if parallel.all2all_backend not in ("allgather_reducescatter", _WITHOUT_VLLMS_SHARDING):
        yield StartupError(
            f"--all2all-backend is '{parallel.all2all_backend}', which is for GPUs.",
            "Start without it. To choose an exchange, set expert_exchange in --additional-config.",
        )
    parallel.all2all_backend = _WITHOUT_VLLMS_SHARDING
    if parallel.expert_placement_strategy != "linear":
        yield StartupError(
            "Each rank holds a run of experts, but --expert-placement-strategy is not 'linear'.",
            "Start without it.",
        )
    by_expert = spreads_experts(settings) and parallel.enable_expert_parallel
    if settings.options(ExpertOptions).expert_exchange != "auto" and not by_expert:
        _log.warning("expert_exchange has no effect: it needs expert parallelism on several ranks.")
    if not spreads_experts(settings):
        return

    ranks, experts = _ranks(settings), model.get_num_experts()
    width = getattr(model.hf_text_config, "moe_intermediate_size", None)
    if by_expert and ranks > experts > 0:
        fitting = experts * parallel.data_parallel_size // ranks
        yield StartupError(
            f"The model has {experts} experts, which is not one for each of {ranks} ranks.",
            f"The nearest that works is --data-parallel-size {fitting}."
            if fitting
            else "The nearest that works is the same without --enable-expert-parallel.",
        )
    if not by_expert and width and width % ranks:
        yield StartupError(
            f"The model's moe_intermediate_size is {width}, which the {ranks} ranks of all "
            "engines cannot share evenly.",
            "The nearest that works is the same with --enable-expert-parallel.",
        )


def _ranks(settings: Settings) -> int:
    parallel = settings.vllm_config.parallel_config
    in_engine = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    return in_engine * parallel.data_parallel_size
