"""The sockets that carry `_messages`."""

import logging
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import zmq
from msgspec import DecodeError, msgpack
from vllm.utils.network_utils import get_tcp_uri

from vllm_cairn import StartupError
from vllm_cairn_kv_transfer.handover._messages import Address, Message, Messages
from vllm_cairn_kv_transfer.handover._transport import TransferError

_log = logging.getLogger("vllm.cairn.kv_transfer")

LATER = object()
"""From a desk's `answer`: ask it again soon."""
SILENCE = object()


@cache
def _context() -> Any:
    context = zmq.Context()
    context.max_sockets, context.ipv6 = 16384, True
    return context


class Line:
    """A connection to a desk, for one thread."""

    def __init__(self, address: Address, patience: float = 5) -> None:
        self._uri, self._patience = get_tcp_uri(*address), patience
        self._socket = _context().socket(zmq.DEALER)
        self._socket.linger = 2000
        try:
            self._socket.connect(self._uri)
        except zmq.ZMQError as error:
            self._socket.close()
            raise TransferError(f"{self._uri} is no address: {error}.") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def tell(self, message: Message) -> None:
        """It may be lost."""
        if self._socket.poll(0, zmq.POLLOUT):
            self._socket.send(msgpack.encode(message))

    def ask(self, message: Message, kind: Any) -> Any:
        self.tell(message)
        if not self._socket.poll(1000 * (1 + self._patience)):
            raise TransferError(f"{self._uri} has not answered for {self._patience:g} s.")
        if (answer := msgpack.decode(self._socket.recv(), type=kind | None)) is None:
            raise TransferError(f"{self._uri} no longer holds the cache.")
        return answer


def tell(address: Address, message: Message) -> None:
    try:
        with Line(address) as line:
            line.tell(message)
    except TransferError as error:
        _log.warning("%s", error)


class Desk:
    """A thread that answers at a port, whatever the engine is busy with.

    `answer` gets a message and how long it has waited. It returns what to send, or `LATER`.
    """

    def __init__(self, address: Address, answer: Callable[[Messages, float], Any]) -> None:
        self._answer, self._is_open = answer, True
        self._socket = _context().socket(zmq.ROUTER)
        self._socket.linger, self._socket.maxmsgsize = 0, 1 << 20
        try:
            self._socket.bind(get_tcp_uri(*address))
        except zmq.ZMQError as error:
            self._socket.close()
            raise StartupError(
                f"The KV connector cannot listen on {get_tcp_uri(*address)}: {error.strerror}.",
                "Give each server on a host a kv_port of its own (VLLM_NIXL_SIDE_CHANNEL_PORT for "
                "NIXL), with room for one port for each data-parallel rank.",
            ) from error
        self._thread = threading.Thread(target=self._serve, name="cairn-desk", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_open = False
        self._thread.join()

    def _serve(self) -> None:
        waiting: list[tuple[bytes, Messages, float]] = []
        decoder, reviewed = msgpack.Decoder(Messages), 0.0
        with self._socket as socket:
            while self._is_open:
                if socket.poll(5 if waiting else 200):
                    sender, *_, text = socket.recv_multipart()
                    try:
                        question = sender, decoder.decode(text), time.monotonic()
                        waiting += filter(self._keeps_waiting, [question])
                    except DecodeError as error:
                        _log.warning("A message to the KV connector was ignored: %s", error)
                if (now := time.monotonic()) > reviewed + 0.002:
                    waiting, reviewed = list(filter(self._keeps_waiting, waiting)), now

    def _keeps_waiting(self, question: tuple[bytes, Messages, float]) -> bool:
        sender, message, since = question
        answer = self._answer(message, time.monotonic() - since)
        if answer is not LATER and answer is not SILENCE:
            self._socket.send_multipart([sender, msgpack.encode(answer)])
        return answer is LATER
