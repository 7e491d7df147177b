"""The two sides, behind vLLM's interface for a connector."""

import socket
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import msgspec
from torch import Tensor
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.platforms import current_platform
from vllm.v1.request import Request

from vllm_cairn import StartupError
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn_kv_transfer.connectors import Caches, PlaneConnector, RequestRefused
from vllm_cairn_kv_transfer.handover import _wire
from vllm_cairn_kv_transfer.handover._decoder import Decoder
from vllm_cairn_kv_transfer.handover._identity import setup_of
from vllm_cairn_kv_transfer.handover._loads import Loads
from vllm_cairn_kv_transfer.handover._messages import (
    Handle,
    Messages,
    Offer,
    Orders,
    Rank,
    Ranks,
    Reloads,
)
from vllm_cairn_kv_transfer.handover._mover import BUFFER_BYTES, Mover
from vllm_cairn_kv_transfer.handover._options import Options
from vllm_cairn_kv_transfer.handover._prefiller import Prefiller
from vllm_cairn_kv_transfer.handover._progress import Progress
from vllm_cairn_kv_transfer.handover._rank import this_rank
from vllm_cairn_kv_transfer.handover._readers import Readers
from vllm_cairn_kv_transfer.handover._transport import Transport


class Handover(PlaneConnector):
    """A connector for split prefill. A subclass says where it listens, and how it reads."""

    option_class: ClassVar[type[Options]] = Options
    """What `kv_connector_extra_config` may hold."""

    is_layerwise: ClassVar[bool] = False
    """Whether a request may come to the decoder first, which then reads during the prefill."""

    _prefiller: Prefiller | None = None
    _decoder: Decoder | None = None
    _desk: _wire.Desk | None = None
    _loads: Loads | None = None
    _progress: Progress | None = None

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.options: Any = self._options_of(self._kv_transfer_config)
        self._orders, self._returned = Orders(), set[str]()

    @abstractmethod
    def first_desk(self) -> tuple[str, int]:
        """The host and port of the first data-parallel engine. The others take the next ports."""

    @abstractmethod
    def connect(self, device: Device, memory: Sequence[Tensor]) -> Transport:
        """A new endpoint on this rank, which may read into `memory` and be read from."""

    @classmethod
    def review(cls, transfer: KVTransferConfig, settings: Settings) -> None:
        cls._options_of(transfer)

    @classmethod
    def _options_of(cls, transfer: KVTransferConfig) -> Any:
        try:
            given = transfer.kv_connector_extra_config
            return msgspec.convert(given, cls.option_class, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(
                f"The kv_connector_extra_config of {transfer.kv_connector} is wrong: {error}.",
                f"Its keys are {', '.join(cls.option_class.__struct_fields__)}.",
            ) from error

    # On each rank.

    def attach(self, caches: Caches) -> None:
        worker, planes, transfer = caches.worker, caches.planes(), self._kv_transfer_config
        device = worker.device
        buffer = device.allocate(BUFFER_BYTES if transfer.is_kv_consumer else 1)
        memory = [each for each in (*worker.cache_memory(), buffer) if len(each)]
        self._readers = Readers(partial(self.connect, device), memory)
        if transfer.is_kv_producer:
            self._readers.served.serve()
        me = this_rank(worker, planes, self._readers.served.address)
        ranks, self._caches = from_every_rank(me), caches
        self._ranks = Ranks(msgspec.msgpack.encode(ranks))
        mover = Mover(device, me, planes, buffer, self._readers.read)
        enter = partial(current_platform.set_device, device.torch_device)
        if transfer.is_kv_consumer:
            layers = {name for rank in ranks for name in rank.planes}
            self._loads = Loads(me, layers, mover, self.options.timeout, caches, enter)
        if transfer.is_kv_producer and self.is_layerwise:
            model = worker.parts.target.model.module
            self._progress = Progress(me.number, model, planes, mover.fence, enter)

    def get_handshake_metadata(self) -> Ranks:
        return self._ranks

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._orders = connector_metadata
        self._returned |= self._orders.returned
        if self._progress:
            self._progress.begin(self._orders)

    def start_load_kv(self, *arguments: Any, **options: Any) -> None:
        orders, self._orders = self._orders, Orders()
        if self._loads:
            self._loads.begin(orders)

    def wait_for_save(self) -> None:
        if self._progress:
            self._progress.end()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results, self._returned = KVConnectorTransferResults(self._returned), set()
        if self._loads:
            self._loads.report(results)
        return results

    def build_connector_worker_meta(self) -> Reloads | None:
        return Reloads(self._caches.reloads) if self._caches.reloads else None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        ranks = msgspec.msgpack.decode(next(iter(metadata.values())).encoded, type=list[Rank])
        config, transfer, options = self._vllm_config, self._kv_transfer_config, self.options
        setup = setup_of(config, self._kv_cache_config)
        host, port = self.first_desk()
        host = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
        address = host, port + config.parallel_config.data_parallel_index
        if transfer.is_kv_producer:
            blank = Handle(*address, uuid.uuid4().hex, "", 0, "", setup, options.kv_lease_duration)
            self._prefiller = Prefiller(blank, ranks)
        if transfer.is_kv_consumer:
            if not options.enforce_handshake_compat:
                setup = {key: value for key, value in setup.items() if key != "model"}
            recomputes = transfer.kv_load_failure_policy == "recompute"
            desk = address if self.is_layerwise else None
            self._decoder = Decoder(setup, recomputes, options.timeout, desk)
        if transfer.is_kv_producer or self.is_layerwise:
            self._desk = _wire.Desk(address, self._answer)

    def _answer(self, message: Messages, waited: float) -> Any:
        if isinstance(message, Offer) and self._decoder:
            self._decoder.offered(message)
        return self._prefiller.answer(message, waited) if self._prefiller else _wire.SILENCE

    def on_new_request(self, request: Request) -> None:
        params = request.kv_transfer_params or {}
        sides = {"do_remote_prefill": self._decoder, "do_remote_decode": self._prefiller}
        for key in filter(params.get, sides):
            if (side := sides[key]) is None:
                role = self._kv_transfer_config.kv_role
                raise RequestRefused(
                    f"it has {key}, but this is a {role}. Send it to the other side."
                )
            side.admit(request, params)
            return

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._decoder.lookup(request, num_computed_tokens) if self._decoder else 0
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """vLLM would not zero their new blocks, of which a load may fill only a part."""
        return ()

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        if self._decoder:
            self._decoder.allocated(request.request_id, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders = self._decoder.take_orders() if self._decoder else Orders()
        if self._prefiller and self._kv_cache_manager:
            self._prefiller.order(orders, scheduler_output, self._kv_cache_manager.get_block_ids)
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        if self._prefiller and isinstance(
            meta := connector_output.kv_connector_worker_meta, Reloads
        ):
            self._prefiller.reloads = meta.count
        if self._decoder:
            for name in connector_output.finished_recving or ():
                self._decoder.loaded(name)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._decoder:
            self._decoder.finish(request.request_id)
        return self._prefiller.finish(request, block_ids) if self._prefiller else (False, None)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def reset_cache(self) -> bool:
        if self._prefiller:
            self._prefiller.end_complete()
        return True

    def shutdown(self) -> None:
        for each in self._desk, self._decoder:
            if each:
                each.close()
