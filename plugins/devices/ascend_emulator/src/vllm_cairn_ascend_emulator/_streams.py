"""Streams and events.

Work runs at once, but each stream keeps a clock, and knows how far it has waited for the others.
So a read that a card could do too early is an error here, every time.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

waits: Counter[str] = Counter()
stalls: Counter[str] = Counter()
calls: Counter[str] = Counter()

Clocks = dict["Stream", int]

_known_to_host: Clocks = {}
_undelivered: list[tuple[Stream, int, Callable[[], object]]] = []
_latest: Clocks = {}
_local = threading.local()
_delivering = threading.RLock()  # Any thread may wait.


def _merge(into: Clocks, clocks: Clocks) -> None:
    for each, tick in clocks.items():
        into[each] = max(into.get(each, 0), tick)


class Stream:
    def __init__(self, device: object = None, priority: int = 0) -> None:
        self._clocks: Clocks = {}
        self._capture: Any = None

    def wait_stream(self, stream: Stream) -> None:
        if self._capture and not stream._capture:
            raise RuntimeError("A stream that is capturing waited for work outside the capture.")
        if stream._capture:
            stream._capture._add_stream(self)
        _merge(self._clocks, stream._clocks)

    def synchronize(self) -> None:
        wait_on_host("Stream.synchronize", self._clocks)


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._clocks: Clocks = {}

    def record(self, stream: Stream | None = None) -> None:
        self._clocks = dict((stream or current_stream())._clocks)

    def synchronize(self) -> None:
        wait_on_host("Event.synchronize", self._clocks)

    def query(self) -> bool:
        """Work is taken to be done only once the host has waited for it, or for later work."""
        with _delivering:
            return all(_known_to_host.get(each, 0) >= tick for each, tick in self._clocks.items())


default_stream = Stream()


def current_stream(device: object = None) -> Stream:
    return getattr(_local, "stream", default_stream)


@contextmanager
def stream(stream: Stream) -> Iterator[None]:
    previous, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = previous


def synchronize(device: object = None) -> None:
    wait_on_host("synchronize", _latest)


def tick() -> tuple[Stream, int]:
    """Count one piece of work on the current stream."""
    current = current_stream()
    _latest[current] = current._clocks[current] = current._clocks.get(current, 0) + 1
    return current, _latest[current]


def has_waited_for(work: tuple[Stream, int] | None) -> bool:
    """Whether `work` is sure to be done before what the current stream does next."""
    if work is None:
        return True
    other, when = work
    return max(current_stream()._clocks.get(other, 0), _known_to_host.get(other, 0)) >= when


def deliver_when_awaited(deliver: Callable[[], object]) -> None:
    _undelivered.append((*tick(), deliver))


def wait_on_host(cause: str, clocks: Clocks | None = None) -> None:
    """The host waits for `clocks`, or else for the current stream."""
    if current_stream()._capture:
        raise RuntimeError(f"{cause} waits for the device, which a capture does not allow.")
    waits[cause] += 1
    with _delivering:
        _merge(_known_to_host, current_stream()._clocks if clocks is None else clocks)
        if _known_to_host.get(default_stream, 0) >= _latest.get(default_stream, 0):
            stalls[cause] += 1
        for copy in list(_undelivered):
            origin, when, deliver = copy
            if _known_to_host.get(origin, 0) >= when:
                _undelivered.remove(copy)
                deliver()
