"""The worker's side of vLLM's KV connectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["kv_transfer"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    config = settings.vllm_config
    if (transfer := config.kv_transfer_config) is None:
        return
    model, parallel = config.model_config, config.parallel_config
    one_file = transfer.kv_connector == "ExampleConnector"
    obstacles = {
        "The model has recurrent states": settings.is_recurrent,
        "The model counts positions by its images (M-RoPE)": model.uses_mrope,
        "The model has sparse attention": settings.is_sparse,
        "The model pools": model.runner_type == "pooling",
        "Ranks share out a request's tokens": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "ExampleConnector would write every rank's heads to one file": one_file
        and parallel.tensor_parallel_size > 1,
    }
    scheduler = config.scheduler_config
    if one_file and not scheduler.long_prefill_token_threshold:  # It stores whole prompts only.
        scheduler.long_prefill_token_threshold = min(settings.max_tokens, settings.max_length)
    remedy = "Start without --kv-transfer-config."
    StartupError.raise_all(
        StartupError(f"{obstacle}, so its caches cannot be transferred.", remedy)
        for obstacle in filter(obstacles.get, obstacles)
    )


@hookimpl
def cairn_scheduler_mixins(settings: Settings) -> list[str]:
    transfers = settings.vllm_config.kv_transfer_config is not None
    return [f"{__name__}._scheduler:RecoveringLoads"] if transfers else []


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    transfer = settings.vllm_config.kv_transfer_config
    if transfer is None or not transfer.is_kv_transfer_instance:
        return []
    from vllm_cairn_kv_transfer._transfers import Transfers

    return [Transfers(worker)]
