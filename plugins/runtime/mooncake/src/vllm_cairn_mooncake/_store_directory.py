"""The scheduler's view of what the store holds. It never waits for the master."""

import logging
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any
from uuid import uuid4

import attrs
from cachetools import TTLCache
from vllm.v1.kv_offload.base import (
    LoadStoreSpec,
    LookupResult,
    OffloadKey,
    PrepareStoreOutput,
    RequestOffloadingContext,
    get_offload_group_idx,
)
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager
from vllm.v1.request import Request

from vllm_cairn_mooncake._store_client import PRIVATE, share_of
from vllm_cairn_mooncake._store_keys import files_digest
from vllm_cairn_offload.tiers import Shares

_log = logging.getLogger("vllm.cairn.mooncake")

# For so long a block that was saved or found is taken to be there still, and is not saved again.
TRUST_SECONDS = 60


@attrs.define
class _Asker:
    adapter: str = ""
    answers: dict[OffloadKey, bool] = attrs.Factory(dict)
    wanted: set[OffloadKey] = attrs.Factory(set)
    reply: Future[dict[OffloadKey, bool]] | None = None
    deadline: float = 0


@attrs.frozen
class _Places(LoadStoreSpec):
    chunk_ids: list[str]


class Directory(CPUOffloadingManager):
    """Its base has no chunks, and only brings each release's way of reporting to these methods."""

    def __init__(self, store: Any, engine: str, shares: Shares, patience: float) -> None:
        super().__init__(num_chunks=0)
        self._store, self._prefix, self._patience = store, f"cairn/{engine}", patience
        groups = {group for sizes in shares.sizes for group in sizes}
        self._ranks = {g: [r for r, sizes in enumerate(shares.sizes) if g in sizes] for g in groups}
        self._askers: dict[str, _Asker] = {}
        self._present: TTLCache[OffloadKey, bool] = TTLCache(1 << 18, TRUST_SECONDS)
        self._adapters = lru_cache(4096)(lambda name, path: files_digest(path))
        self._thread = ThreadPoolExecutor(1, "Looking")
        self._probe: Future[Any] | None = None
        self._is_down = False

    def enrol(self, request: Request) -> None:
        adapter = request.lora_request
        try:
            digest = self._adapters(adapter.lora_name, adapter.lora_path) if adapter else ""
        except OSError:  # The workers say what is wrong with it.
            digest = uuid4().hex
        self._askers.setdefault(request.request_id, _Asker(digest))

    def lookup(self, key: OffloadKey, req_context: Any) -> LookupResult:
        asker = self._askers[req_context.req_id]
        if key not in asker.answers and asker.reply and asker.reply.done():
            self._take_reply(asker)
        if key in asker.answers:
            return LookupResult.HIT if asker.answers[key] else LookupResult.MISS
        if self._is_down:
            return LookupResult.MISS
        if asker.reply is None:
            asker.wanted.add(key)
        return LookupResult.RETRY

    def on_schedule_end(self, context: Any) -> bool:
        for name in *context.new_req_ids, *context.preempted_req_ids:
            if name in self._askers:  # It will ask anew if it has to wait again.
                self._askers[name] = _Asker(self._askers[name].adapter)
        now = time.monotonic()
        for asker in self._askers.values():
            if asker.wanted:
                keys, asker.wanted = {k: self._place(k, asker) for k in asker.wanted}, set()
                asker.reply, asker.deadline = (
                    self._thread.submit(self._ask, keys),
                    now + self._patience,
                )
            elif asker.reply and not asker.reply.done() and now > asker.deadline:
                self._lose_touch()
        if self._is_down:
            self._try_again()
        return False

    def prepare_load(self, keys: Collection[OffloadKey], req_context: Any) -> _Places:
        return _Places([self._place(key, self._askers[req_context.req_id]) for key in keys])

    def prepare_store(
        self, keys: Collection[OffloadKey], req_context: Any, **options: Any
    ) -> PrepareStoreOutput:
        new = [] if self._is_down else [key for key in keys if key not in self._present]
        self._present.update(dict.fromkeys(new, True))
        return PrepareStoreOutput(new, self.prepare_load(new, req_context), [])

    def complete_load(self, keys: Collection[OffloadKey], req_context: Any) -> None:
        """The master's lease ends by itself."""

    def complete_store(
        self,
        keys: Collection[OffloadKey],
        req_context: Any,
        *,
        success: bool = True,
        **options: Any,
    ) -> list[OffloadKey]:
        for key in () if success else keys:
            self._present.pop(key, None)
        return []

    def on_new_request(self, req_context: Any) -> Any:
        return RequestOffloadingContext()

    def on_request_finished(self, req_context: Any) -> None:
        self._askers.pop(req_context.req_id, None)

    def reset_cache(self) -> None:
        """It is how a change of weights shows. The other engines keep theirs, and their blocks."""
        _log.warning("The caches were reset, so this engine no longer shares blocks with others.")
        self._prefix = f"{PRIVATE}/{uuid4().hex}"
        self._askers = {name: _Asker(asker.adapter) for name, asker in self._askers.items()}
        self._present.clear()

    def get_stats(self) -> None:
        return None

    def shutdown(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._store.close()

    def _place(self, key: OffloadKey, asker: _Asker) -> str:
        return f"{self._prefix}/{asker.adapter}{key.hex()}"

    def _ask(self, places: dict[OffloadKey, str]) -> dict[OffloadKey, bool]:
        """In the thread. A block is there if every rank's share is."""
        shares = [(k, r) for k in places for r in self._ranks.get(get_offload_group_idx(k), ())]
        found = self._exist([share_of(places[key], rank) for key, rank in shares])
        lacking = {key for (key, _), is_there in zip(shares, found, strict=True) if not is_there}
        return {key: key not in lacking for key in places}

    def _exist(self, keys: list[str]) -> list[int]:
        found: list[int] = self._store.batch_is_exist(keys)
        if len(found) != len(keys) or min(found, default=0) < 0:
            raise ConnectionError("Mooncake's master did not answer")
        return found

    def _take_reply(self, asker: _Asker) -> None:
        reply, asker.reply = asker.reply, None
        assert reply is not None
        if reply.exception():
            self._lose_touch()
            return
        asker.answers |= reply.result()
        for key, is_there in reply.result().items():
            if is_there:
                self._present[key] = True
            else:
                self._present.pop(key, None)

    def _lose_touch(self) -> None:
        if not self._is_down:
            _log.warning("Mooncake's master does not answer. Prompts are computed until it does.")
        self._is_down = True
        self._present.clear()
        for asker in self._askers.values():
            if asker.reply:
                asker.reply.cancel()
            asker.reply, asker.wanted = None, set()

    def _try_again(self) -> None:
        if self._probe and self._probe.done() and not self._probe.exception():
            _log.info("Mooncake's master answers again.")
            self._is_down, self._probe = False, None
        elif self._probe is None or self._probe.done():
            self._probe = self._thread.submit(self._exist, [self._prefix])
