"""Pipeline parallelism."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.model import Model
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage


@hookimpl
def cairn_features() -> list[str]:
    return ["pp"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    if settings.vllm_config.parallel_config.pipeline_parallel_size > 1:
        from vllm_cairn_pp._partition import refuse_bad_partition

        refuse_bad_partition(settings)


@hookimpl
def cairn_stages(settings: Settings, model: Model) -> list[Stage]:
    if settings.vllm_config.parallel_config.pipeline_parallel_size == 1:
        return []
    from vllm_cairn_pp._stage import PipelineStage

    return [PipelineStage(model.input_buffer, settings.vllm_config.max_concurrent_batches)]
