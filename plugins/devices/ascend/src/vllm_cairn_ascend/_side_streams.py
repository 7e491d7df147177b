"""Streams for work that runs beside the model's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch_npu


class SideStream:
    """Keep what its work reads alive until `join`.

    What that work allocates is safe without more: the stream reuses memory only after a `fork`.
    """

    def __init__(self) -> None:
        self._stream = torch_npu.npu.Stream()

    @contextmanager
    def fork(self) -> Iterator[None]:
        """Work in this block follows all that the current stream has been given so far."""
        self._stream.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(self._stream):
            yield
        _out.add(self)

    def join(self) -> None:
        if self in _out:
            torch_npu.npu.current_stream().wait_stream(self._stream)
            _out.remove(self)


_out: WeakSet[SideStream] = WeakSet()


def join_side_streams() -> None:
    """A capture can neither begin nor end while one is still out."""
    for stream in list(_out):
        stream.join()
