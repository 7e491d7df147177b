"""The prefiller's scheduler: it lends out the blocks of the prompts that it computes."""

import copy
import logging
import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import msgspec
from vllm.v1.request import Request, RequestStatus

from vllm_cairn_kv_transfer.handover import _wire
from vllm_cairn_kv_transfer.handover._identity import prompt_digest
from vllm_cairn_kv_transfer.handover._messages import (
    RENEWAL_SECONDS,
    Address,
    Ask,
    Callback,
    Describe,
    Handle,
    Messages,
    Offer,
    Orders,
    Rank,
    Release,
    Renew,
    Status,
    Written,
)

_log = logging.getLogger("vllm.cairn.kv_transfer")

_ENDED_WELL = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED


@attrs.define
class _Lease:
    request: str
    is_watched: bool
    offer: tuple[Address, Offer] | None
    """It waits for the first step. Until then, a decoder's blocks would be held for nothing."""
    status: Status = attrs.Factory(Status)
    ends: float = math.inf
    marks: dict[str, dict[int, int]] = attrs.Factory(lambda: defaultdict(dict))
    """The tokens that each layer holds on each rank."""


class Prefiller:
    def __init__(self, blank: Handle, ranks: Sequence[Rank]) -> None:
        """`blank` has what the handles of all requests share."""
        self._blank, self._ranks = blank, msgspec.Raw(msgspec.msgpack.encode(ranks))
        self._holders: dict[str, int] = defaultdict(int)
        for name in (name for rank in ranks for name in rank.planes):
            self._holders[name] += 1
        planes = (plane for rank in ranks for own in rank.planes.values() for plane in own)
        self._forgets = any(form.forgets for _, form in planes)
        self.reloads = 0
        self._handles: dict[str, Handle] = {}
        self._lock = threading.Lock()  # The desk's thread shares what follows.
        self._leases: dict[str, _Lease] = {}
        self._returned: set[str] = set()

    def admit(self, request: Request, params: dict[str, Any]) -> None:
        callback = msgspec.convert(params, Callback) if "decoder_ticket" in params else None
        ticket, digest = secrets.token_hex(16), prompt_digest(request)
        tokens = request.num_prompt_tokens - 1  # The decoder needs logits, so it computes the last.
        if request.resumable or request.skip_reading_external_kv:
            tokens = 0
        elif self._forgets and tokens:
            tokens *= _cut_last_token(request)
        handle = self._handles[request.request_id] = msgspec.structs.replace(
            self._blank, remote_request_id=ticket, remote_num_tokens=tokens, remote_prompt=digest
        )
        offer = None
        if callback:
            decoder = callback.decoder_host, callback.decoder_port
            offer = decoder, Offer(callback.decoder_ticket, handle)
        if tokens:
            with self._lock:
                self._leases[ticket] = _Lease(request.request_id, offer is not None, offer)
        elif offer:
            _wire.tell(*offer)

    def finish(self, request: Request, tables: Any) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks are held, and the `kv_transfer_params` of its answer."""
        if (handle := self._handles.pop(request.request_id, None)) is None:
            return False, None
        with self._lock:
            lease = self._leases.pop(handle.remote_request_id, None)
            if request.status not in _ENDED_WELL:
                return False, None
            if lease:
                self._leases[handle.remote_request_id] = lease
                lease.ends = time.monotonic() + handle.remote_lease_seconds
                version, attempt = lease.status.version + 1, lease.status.attempt
                lease.status = Status(version, attempt, list(map(list, tables)), is_complete=True)
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        return lease is not None, flags | msgspec.to_builtins(handle)

    def order(self, orders: Orders, step: Any, tables_of: Callable[[str], Any]) -> None:
        """Add what the workers must know of a `SchedulerOutput`."""
        now = time.monotonic()
        with self._lock:
            for ticket, lease in list(self._leases.items()):
                name, status = lease.request, lease.status
                if lease.ends < now:
                    _log.warning("No decoder asks for the cache of %s, so it is freed.", name)
                    self._end(ticket)
                if status.is_complete or not lease.is_watched:
                    continue
                if name in (step.preempted_req_ids or ()):
                    status = lease.status = Status(status.version + 1, status.attempt + 1)
                    lease.marks.clear()
                if name in step.num_scheduled_tokens:
                    status.tables = list(map(list, tables_of(name)))
                    orders.watched[name] = ticket, status.attempt
                    if lease.offer:
                        _wire.tell(*lease.offer)
                        lease.offer = None
            orders.returned, self._returned = self._returned, set()
        orders.desk = self._blank.address

    def end_complete(self) -> None:
        """The caches are outdated. Requests that are under way are computed anew."""
        with self._lock:
            for ticket in [t for t, lease in self._leases.items() if lease.status.is_complete]:
                self._end(ticket)

    def answer(self, message: Messages, waited: float) -> Any:
        with self._lock:
            if (lease := self._leases.get(message.ticket)) is None:
                return None if isinstance(message, Ask | Describe) else _wire.SILENCE
            if isinstance(message, Ask | Renew) and lease.status.is_complete:
                lease.ends = time.monotonic() + self._blank.remote_lease_seconds
            match message:
                case Describe():
                    return self._ranks
                case Ask(seen=seen) if seen == lease.status.version and waited < 1:
                    return _wire.LATER
                case Ask():
                    lease.status.reloads = self.reloads
                    return msgspec.Raw(msgspec.msgpack.encode(lease.status))
                case Release(is_shared=True):  # Any other that wants it will soon renew it.
                    if lease.status.is_complete:
                        lease.ends = min(lease.ends, time.monotonic() + 3 * RENEWAL_SECONDS)
                case Release():
                    self._end(message.ticket)
                case Written() if message.attempt == lease.status.attempt:
                    self._note(lease, message)
            return _wire.SILENCE

    def _note(self, lease: _Lease, written: Written) -> None:
        for name in written.layers:
            (marks := lease.marks[name])[written.rank] = written.tokens
            tokens = min(marks.values()) if len(marks) == self._holders.get(name) else 0
            if tokens > lease.status.written.get(name, 0):
                lease.status.written[name] = tokens
                lease.status.version += 1

    def _end(self, ticket: str) -> None:
        if (lease := self._leases.pop(ticket)).status.is_complete:
            self._returned.add(lease.request)


def _cut_last_token(request: Request) -> bool:
    """A state or a window cannot step back, so the prefiller must stop where the decoder starts."""
    places = (item.mm_position for item in request.mm_features)
    ends_in_media = any(at.offset + at.length >= request.num_prompt_tokens for at in places)
    if request.prompt_token_ids is None or request.prompt_embeds is not None or ends_in_media:
        return False
    assert request.sampling_params is not None
    params = request.sampling_params = copy.copy(request.sampling_params)
    params.min_tokens, params.max_tokens, request.max_tokens = 0, 1, 1
    request.prompt_token_ids = request.prompt_token_ids[:-1]
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    request.block_hashes.clear()
    request.update_block_hashes()
    return True
