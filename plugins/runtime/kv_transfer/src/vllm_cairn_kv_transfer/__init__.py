"""The worker's side of vLLM's KV connectors."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import attrs

from vllm_cairn import Series, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.kv_transfer")


@attrs.frozen
class TransferOptions:
    recompute_scheduler_enable: bool = attrs.field(
        default=False, metadata={"parent": "scheduler_config"}
    )
    """Whether a decoder ends a request that it must preempt, for its proxy to send again."""


@hookimpl
def cairn_options() -> list[type]:
    return [TransferOptions]


@hookimpl
def cairn_features() -> list[str]:
    return ["kv_transfer"]


@hookimpl
def cairn_connectors() -> dict[str, str]:
    return {"NixlPullConnector": f"{__name__}._nixl:NixlConnector"}  # NixlConnector stands for it.


@hookimpl
def cairn_configure(settings: Settings) -> None:
    transfer = settings.vllm_config.kv_transfer_config
    hands_back = settings.options(TransferOptions).recompute_scheduler_enable
    if hands_back and not (transfer and transfer.is_kv_consumer):
        _log.warning("recompute_scheduler_enable has no effect: this is not a split's decoder.")
    if transfer is not None:
        from vllm_cairn_kv_transfer._choice import review

        review(settings)


@hookimpl
def cairn_scheduler_mixins(settings: Settings) -> list[str]:
    if settings.vllm_config.kv_transfer_config is None:
        return []
    hands_back = settings.options(TransferOptions).recompute_scheduler_enable
    mixins = ["_scheduler:RecoveringLoads", *["_hand_back:HandingBack"] * hands_back]
    return [f"{__name__}.{each}" for each in mixins]


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    transfer = settings.vllm_config.kv_transfer_config
    if transfer is None or not transfer.is_kv_transfer_instance:
        return []
    from vllm_cairn_kv_transfer._transfers import Transfers

    return [Transfers(worker)]


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series("kv_loads", "Caches that a decoder loaded from a prefiller.", key="loads"),
        Series("kv_failed_loads", "Caches that a decoder failed to load.", key="failed_loads"),
        Series("kv_loaded_bytes", "Bytes that a decoder loaded.", key="loaded_bytes"),
        Series(
            "kv_load_seconds", "Time that those loads took.", key="load_microseconds", scale=1e-6
        ),
        Series(
            "recomputed_tokens",
            "Tokens computed again, to replace an unusable cache.",
        ),
    ]
