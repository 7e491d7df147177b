"""A prefix cache beyond the device's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import Series, StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["kv_offload"]


@hookimpl
def cairn_connectors() -> dict[str, str]:
    return {"OffloadingConnector": f"{__name__}._host:OffloadingConnector"}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    config = settings.vllm_config
    if (transfer := config.kv_transfer_config) is None:
        return
    if config.cache_config.kv_offloading_size and transfer.kv_connector != "OffloadingConnector":
        raise StartupError(
            f"--kv-offloading-size would use {transfer.kv_connector}, which needs a GPU.",
            "Start without --kv-offloading-backend and VLLM_USE_SIMPLE_KV_OFFLOAD.",
        )


@hookimpl
def cairn_scheduler_mixins(settings: Settings) -> list[str]:
    return [f"{__name__}._scheduler:Tiered"] if settings.vllm_config.kv_transfer_config else []


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series("offload_save_blocks", "Blocks saved to host memory."),
        Series("offload_load_blocks", "Blocks loaded from host memory."),
    ]
