"""A prefix cache that engines share through Mooncake's store."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
from vllm.config import KVTransferConfig
from vllm.v1.kv_offload.base import OffloadingSpec
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.request import Request

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings
from vllm_cairn_mooncake._store_client import StoreTier, connect
from vllm_cairn_mooncake._store_config import VARIABLE, read_config
from vllm_cairn_mooncake._store_directory import Directory
from vllm_cairn_mooncake._store_keys import engine_digest
from vllm_cairn_offload.tiers import Shares, Tier, TierConnector, options_of

_log = logging.getLogger("vllm.cairn.mooncake")

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]
_WITHOUT_EFFECT = {
    "lookup_rpc_port": "the scheduler asks the master itself",
    "mooncake_rpc_port": "the scheduler asks the master itself",
    "lookup_async": "no step waits for the master",
    "load_async": "no step waits for a load",
    "register_buffer": "blocks go through the client's own buffer",
}


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    cache_prefix: str = ""
    save_decode_cache: bool = False
    consumer_is_to_put: bool = False
    consumer_is_to_load: bool = True
    lookup_timeout_s: _Seconds = 1
    timeout: _Seconds = 10
    backend: str = "mooncake"
    use_layerwise: bool = False
    lookup_rpc_port: int = 0
    mooncake_rpc_port: int = 0
    lookup_async: bool = True
    load_async: bool = True
    register_buffer: bool = True


class MooncakeStoreConnector(TierConnector):
    counted_as = "store"

    @classmethod
    def review(cls, transfer: KVTransferConfig, settings: Settings) -> None:
        StartupError.raise_all(_faults(transfer, settings))
        super().review(transfer, settings)
        if Path(os.environ.get(VARIABLE, "")).is_file():  # A plan may be made on another host.
            read_config()

    def make_spec(self, config: OffloadingConfig, shares: Shares) -> OffloadingSpec:
        transfer = self._kv_transfer_config
        options = options_of(transfer, _Options)
        for name in sorted(_WITHOUT_EFFECT.keys() & transfer.kv_connector_extra_config.keys()):
            _log.info("%s has no effect: %s.", name, _WITHOUT_EFFECT[name])
        engine = engine_digest(self._vllm_config, shares, options.cache_prefix)
        _log.info("This engine shares blocks with those that have the digest %s.", engine)
        # It moves no block, so it needs neither memory nor a card's transport.
        store = connect(read_config(), "tcp", 0, 0)
        self._directory = Directory(store, engine, shares, options.lookup_timeout_s)
        given = {
            "access_mode": _access(transfer, options),
            "offload_prompt_only": not options.save_decode_cache,
        }
        return _Spec(replace(config, extra_config=given), self._directory)

    def open_tier(self, shares: Shares, rank: int) -> Tier:
        patience = options_of(self._kv_transfer_config, _Options).timeout
        self._tier = StoreTier(read_config(), rank, shares.widest, patience)
        return self._tier

    def place(self, chunk: Any, block: int) -> Any:
        return chunk  # Each has one block.

    def on_new_request(self, request: Request) -> None:
        self._directory.enrol(request)
        super().on_new_request(request)

    def finish_forward(self) -> None:
        self._tier.has_first_weights &= not self.worker.is_outdated


class _Spec(OffloadingSpec):
    def __init__(self, config: OffloadingConfig, directory: Directory) -> None:
        super().__init__(config)
        self._directory = directory

    def get_manager(self) -> Directory:
        return self._directory

    def get_worker(self, kv_caches: Any) -> NoReturn:
        raise TypeError("The connector has workers of its own.")


def _access(transfer: KVTransferConfig, options: _Options) -> str:
    """vLLM's name for what the role may do, or "" for nothing."""
    if transfer.is_kv_producer:
        return "readwrite"
    saves = options.consumer_is_to_put or options.save_decode_cache
    return "read" * options.consumer_is_to_load + "write" * saves


def _faults(transfer: KVTransferConfig, settings: Settings) -> Iterator[StartupError]:
    options = options_of(transfer, _Options)
    if options.backend != "mooncake":
        cause = f"Cairn has no store with the backend '{options.backend}'."
        yield StartupError(cause, 'Set "backend" to "mooncake".')
    if options.use_layerwise:
        cause = "use_layerwise is set, but the store takes all layers of a block as one object."
        yield StartupError(cause, "Remove it. Saves and loads already run beside the steps.")
    if not _access(transfer, options):
        cause = "As a consumer without consumer_is_to_load, the store would neither load nor save."
        yield StartupError(cause, "Remove that option, or the connector.")
    algorithm = settings.vllm_config.cache_config.prefix_caching_hash_algo
    if algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
        cause = f"With {algorithm}, each process would have other keys for the same blocks."
        yield StartupError(cause, "Give all servers one PYTHONHASHSEED, or hash with sha256.")
