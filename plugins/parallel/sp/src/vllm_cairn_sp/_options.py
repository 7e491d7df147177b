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


def in_force(settings: Settings) -> SequenceOptions:
    alone = settings.vllm_config.parallel_config.tensor_parallel_size == 1
    # A draft has few layers and few tokens, so it runs as under plain tensor parallelism.
    return SequenceOptions() if alone or settings.is_draft else settings.options(SequenceOptions)


def review(settings: Settings) -> None:
    options = settings.options(SequenceOptions)
    ranks = settings.vllm_config.parallel_config.tensor_parallel_size
    if ranks == 1:
        for key in (key for key, value in attrs.asdict(options).items() if value):
            _log.warning("%s has no effect: it needs --tensor-parallel-size above 1.", key)
        return
    if options.enable_flashcomm1 and options.enable_matmul_allreduce:
        _log.warning("enable_matmul_allreduce has no effect: sharded tokens need no all-reduce.")
    sizes = [size for size in range(1, ranks) if not ranks % size]
    if (asked := options.enable_flashcomm2_parallel_size) and asked not in sizes:
        raise StartupError(
            f"enable_flashcomm2_parallel_size is {asked}, but it must divide the {ranks} "
            "tensor-parallel ranks into several groups.",
            f"The nearest that works is {min(sizes, key=lambda size: abs(size - asked))}.",
        )
