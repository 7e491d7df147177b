"""Sleeping, waking, and reloading weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["sleep"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    config = settings.vllm_config
    if config.model_config.enable_sleep_mode and config.kv_transfer_config:
        raise StartupError(
            "A KV connector keeps hold of the caches, which sleeping would free.",
            "Start without --enable-sleep-mode, or without --kv-transfer-config.",
        )


@hookimpl
def cairn_services(worker: Worker) -> list[Service]:
    from vllm_cairn_sleep._sleeper import Sleeper

    return [Sleeper(worker)]
