"""The plugin's keys in `--additional-config`, under vllm-ascend's names."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import attrs

from vllm_cairn import StartupError

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.sp")


@attrs.frozen
class SequenceOptions:
    enable_flashcomm1: bool = attrs.field(
        default=False, metadata={"variable": "VLLM_ASCEND_ENABLE_FLASHCOMM1"}
    )
    enable_flashcomm2_parallel_size: int = attrs.field(
        default=0,
        validator=attrs.validators.ge(0),
        metadata={"variable": "VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE"},
    )
    enable_matmul_allreduce: bool = attrs.field(
        default=False, metadata={"variable": "VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE"}
    )
    enable_shared_expert_dp: bool = False


def in_force(settings: Settings) -> SequenceOptions:
    config, options = settings.vllm_config, settings.options(SequenceOptions)
    # A draft has few layers and few tokens, so it runs as under plain tensor parallelism.
    if config.parallel_config.tensor_parallel_size == 1 or settings.is_draft:
        return SequenceOptions()
    whole = options.enable_shared_expert_dp and bool(config.model_config.is_moe)
    sharded = options.enable_flashcomm1 or whole  # A whole expert takes this rank's tokens.
    return attrs.evolve(options, enable_flashcomm1=sharded, enable_shared_expert_dp=whole)


def without_shards(settings: Settings) -> str:
    """The remedy if a model's tokens cannot be sharded."""
    keys = "enable_flashcomm1", "enable_shared_expert_dp"
    given = (key for key in keys if getattr(settings.options(SequenceOptions), key))
    return f"The nearest that works is the same without {' and '.join(given)}."


def review(settings: Settings) -> None:
    options = settings.options(SequenceOptions)
    ranks = settings.vllm_config.parallel_config.tensor_parallel_size
    if ranks == 1:
        for key in (key for key, value in attrs.asdict(options).items() if value):
            _log.warning("%s has no effect: it needs --tensor-parallel-size above 1.", key)
        return
    if options.enable_shared_expert_dp and not settings.vllm_config.model_config.is_moe:
        _log.warning("enable_shared_expert_dp has no effect: the model has no experts.")
    options = in_force(settings)
    if options.enable_shared_expert_dp and settings.vllm_config.lora_config:
        raise StartupError(
            "Adapters cannot follow the shard of the tokens that a whole shared expert takes.",
            "Start without --enable-lora, or without enable_shared_expert_dp.",
        )
    if options.enable_flashcomm1 and options.enable_matmul_allreduce:
        _log.warning("enable_matmul_allreduce has no effect: sharded tokens need no all-reduce.")
    sizes = [size for size in range(1, ranks) if not ranks % size]
    if (asked := options.enable_flashcomm2_parallel_size) and asked not in sizes:
        raise StartupError(
            f"enable_flashcomm2_parallel_size is {asked}, but it must divide the {ranks} "
            "tensor-parallel ranks into several groups.",
            f"The nearest that works is {min(sizes, key=lambda size: abs(size - asked))}.",
        )
