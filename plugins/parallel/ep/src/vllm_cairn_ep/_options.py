"""The plugin's keys in `--additional-config`, and vLLM's flags for experts."""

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
class FinerSplits:
    """vllm-ascend's. Each is a number of data-parallel engines."""

    lmhead_tensor_parallel_size: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    embedding_tensor_parallel_size: int = 0
    mlp_tensor_parallel_size: int = 0
    olora_tensor_parallel_size: int = 0
    oproj_tensor_parallel_size: int = 0


@attrs.frozen
class ExpertOptions:
    finegrained_tp_config: FinerSplits = FinerSplits()
    expert_exchange: Literal["auto", "all_gather", "all_to_all"] = "auto"


def spreads_experts(settings: Settings) -> bool:
    """Without `--enable-expert-parallel`, data-parallel engines still share slices of them."""
    config = settings.vllm_config
    parallel = config.parallel_config
    wanted = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    return bool(config.model_config.is_moe and wanted and _ranks(settings) > 1)


def head_ranks(settings: Settings) -> int:
    """How many engines split the head. Only those that share experts run their steps together."""
    config = settings.vllm_config
    model, engines = config.model_config, config.parallel_config.data_parallel_size
    asked = settings.options(ExpertOptions).finegrained_tp_config.lmhead_tensor_parallel_size
    # For a head of another dtype, vLLM reads the matrix by itself.
    is_plain = model.runner_type == "generate" and model.head_dtype == model.dtype
    return asked if asked and engines > 1 and model.is_moe and is_plain else 1


def _review_splits(settings: Settings) -> Iterator[StartupError]:
    splits = attrs.asdict(settings.options(ExpertOptions).finegrained_tp_config)
    asked, size = splits.pop("lmhead_tensor_parallel_size"), head_ranks(settings)
    for key in (key for key, value in splits.items() if value > 1):
        _log.warning("%s has no effect: engines split only their experts and their head.", key)
    if asked > size:
        _log.warning(
            "lmhead_tensor_parallel_size has no effect: it needs a model with experts that "
            "generates with a head of its own dtype, and --data-parallel-size above 1."
        )
    if (engines := settings.vllm_config.parallel_config.data_parallel_size) % size:
        sizes = [each for each in range(2, engines + 1) if not engines % each]
        yield StartupError(
            f"lmhead_tensor_parallel_size is {size}, which does not divide the {engines} engines.",
            f"The nearest that works is {min(sizes, key=lambda each: abs(each - size))}.",
        )


def review(settings: Settings) -> Iterator[StartupError]:
    yield from _review_splits(settings)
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
    if parallel.enable_ep_weight_filter:
        _log.warning(
            "--enable-ep-weight-filter has no effect: by default the files are mapped, and a rank "
            "copies only its own experts from them."
        )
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
