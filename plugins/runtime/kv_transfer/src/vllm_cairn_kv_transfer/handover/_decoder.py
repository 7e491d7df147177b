"""The decoder's scheduler: it checks what a request brings, orders its load, and ends the lease."""

import logging
import math
import re
import secrets
import threading
import time
from collections import deque
from typing import Any

import attrs
import msgspec
import requests
from vllm.v1.request import Request

from vllm_cairn_kv_transfer.connectors import RequestRefused
from vllm_cairn_kv_transfer.handover import _wire
from vllm_cairn_kv_transfer.handover._identity import prompt_digest
from vllm_cairn_kv_transfer.handover._messages import (
    RENEWAL_SECONDS,
    Address,
    Handle,
    Load,
    Offer,
    Orders,
    Release,
    Renew,
)

_log = logging.getLogger("vllm.cairn.kv_transfer")

_CHOICE = re.compile(r"\d+_")  # How vLLM begins the name of one of several choices.


@attrs.define
class _Call:
    """A request for which the proxy has been asked to find a prefiller."""

    ticket: str
    deadline: float = math.inf
    handle: Handle | None = None
    failure: str = "no prefiller has taken it up"


class Decoder:
    def __init__(
        self, setup: dict[str, str], recomputes: bool, patience: float, desk: Address | None
    ) -> None:
        """With a `desk`, requests may come here before they have been to a prefiller."""
        self._setup, self._recomputes = setup, recomputes
        self._patience, self._desk = patience, desk
        self._calls: dict[str, _Call] = {}
        self._handles: dict[str, Handle] = {}
        self._starts: dict[str, int] = {}
        self._loading: set[str] = set()
        self._released: deque[str] = deque(maxlen=1024)
        self._orders = Orders()
        self._closed = threading.Event()
        threading.Thread(target=self._renew, name="cairn-leases", daemon=True).start()

    def admit(self, request: Request, params: dict[str, Any]) -> None:
        if "metaserver" not in params or "remote_request_id" in params:
            self._accept(request, msgspec.convert(params, Handle))
        elif self._desk is None:
            raise RequestRefused("it names a metaserver. Start with MooncakeLayerwiseConnector.")
        else:
            url = msgspec.convert(params["metaserver"], str)
            call = _Call(secrets.token_hex(16))
            self._calls[request.request_id] = call
            threading.Thread(target=self._call, args=(url, request, call), daemon=True).start()

    def lookup(self, request: Request, computed: int) -> int | None:
        """The tokens to load beyond those `computed`, or None if that is not known yet."""
        name = request.request_id
        if call := self._calls.get(name):
            if call.handle is None and time.monotonic() < call.deadline:
                return None
            del self._calls[name]
            if call.handle is None:
                self._cannot_load(call.failure)
            else:
                self._accept(request, call.handle)
        if name not in self._handles:
            return 0
        self._starts[name] = computed
        return max(0, self._handles[name].remote_num_tokens - computed)

    def allocated(self, name: str, tables: Any, tokens: int) -> None:
        if name in self._loading or name not in self._handles:
            return
        if not tokens:
            self._let_go(name)
            return
        self._loading.add(name)
        load = Load(self._handles[name], list(map(list, tables)), self._starts[name])
        self._orders.loads[name] = load

    def loaded(self, name: str) -> None:
        """Its load is over, for better or worse."""
        if name in self._loading:
            self._loading.remove(name)
            self._let_go(name)

    def finish(self, name: str) -> None:
        if (call := self._calls.pop(name, None)) and call.handle:
            self._handles[name] = call.handle
        if name in self._loading:
            self._orders.abandoned.add(name)
        elif name in self._handles:
            self._let_go(name)

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def offered(self, offer: Offer) -> None:
        """Called on the desk's thread."""
        for call in list(self._calls.values()):
            if call.ticket == offer.ticket and call.handle is None:
                call.handle = offer.handle
                return
        _wire.tell(offer.handle.address, Release(offer.handle.remote_request_id))

    def close(self) -> None:
        self._closed.set()

    def _accept(self, request: Request, handle: Handle) -> None:
        name, theirs = request.request_id, handle.remote_setup
        differences = [
            f"{key} ({theirs.get(key)} there, {own} here)"
            for key, own in self._setup.items()
            if theirs.get(key) != own
        ]
        if differences:
            self._release(handle)
            self._cannot_load(
                f"the prefiller and the decoder differ in their {' and '.join(differences)}. "
                "Start both alike"
            )
        elif handle.remote_num_tokens >= request.num_prompt_tokens or (
            handle.remote_prompt != prompt_digest(request)
        ):  # A call with several prompts has one handle for them all.
            _log.warning("%s is computed here, as the prefiller had another prompt.", name)
        elif handle.remote_num_tokens and handle.remote_request_id not in self._released:
            self._handles[name] = handle

    def _cannot_load(self, reason: str) -> None:
        if not self._recomputes:
            raise RequestRefused(f"{reason}.")
        _log.warning("A prompt is computed here, because %s.", reason)

    def _let_go(self, name: str) -> None:
        """The choices of one call share a lease."""
        handle = self._handles.pop(name)
        self._starts.pop(name, None)
        if handle in self._handles.values():
            return
        if _CHOICE.match(name):
            _wire.tell(handle.address, Release(handle.remote_request_id, is_shared=True))
        else:
            self._release(handle)

    def _release(self, handle: Handle) -> None:
        self._released.append(handle.remote_request_id)
        _wire.tell(handle.address, Release(handle.remote_request_id))

    def _call(self, url: str, request: Request, call: _Call) -> None:
        assert self._desk is not None
        params: dict[str, Any] = {
            # The proxy knows it without vLLM's random ending, and without a choice's number.
            "request_id": re.sub(r"^\d+_|-[0-9a-f]{8}$", "", request.request_id),
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "decoder_host": self._desk[0],
            "decoder_port": self._desk[1],
            "decoder_ticket": call.ticket,
        }
        try:  # The proxy answers when the prefiller has.
            requests.post(url, json=params, timeout=(self._patience, 3600)).raise_for_status()
        except requests.RequestException as error:
            call.failure, call.deadline = f"the metaserver failed: {error}", 0
        else:
            call.deadline = time.monotonic() + 2

    def _renew(self) -> None:
        """A request may wait here for longer than a lease lasts."""
        renewed: dict[str, float] = {}
        while not self._closed.wait(0.25):
            offered = (call.handle for call in list(self._calls.values()) if call.handle)
            held = {each.remote_request_id: each for each in [*self._handles.values(), *offered]}
            now = time.monotonic()
            renewed = {ticket: renewed.get(ticket, -math.inf) for ticket in held}
            for ticket, handle in held.items():
                if now - renewed[ticket] > min(RENEWAL_SECONDS, handle.remote_lease_seconds / 3):
                    renewed[ticket] = now
                    _wire.tell(handle.address, Renew(ticket))
