"""Reading from other ranks: in few pieces, and so that a read that has failed writes no more."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_cairn_kv_transfer.handover._messages import Rank
from vllm_cairn_kv_transfer.handover._transport import TransferError, Transport

_SCRATCH_BYTES = 4 << 20  # It stays in the processor's cache.
_RUN_BYTES = 512 << 10  # Several runs go over several connections at once.
# Over TCP, asking for one more piece takes as long as moving so many bytes.
_PIECE_BYTES = 96 << 10

# It keeps the GIL, for which it would otherwise wait after each of thousands of calls.
_copy = ctypes.PyDLL(None).memcpy
_copy.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

Connect = Callable[[Sequence[Tensor]], Transport]


class Readers:
    """A peer that was only suspended would go on sending, into blocks of another request by then.

    So each read has an endpoint to itself, which is dropped if it fails.
    """

    def __init__(self, connect: Connect, memory: Sequence[Tensor]) -> None:
        self._connect, self._memory = connect, memory
        self.served = connect(memory)
        """The endpoint that others read from."""
        self._idle: list[_Reader] = []

    def read(self, peer: Rank, pieces: np.ndarray) -> None:
        if self.served.stops_on_failure:
            self.served.read(peer.address, pieces)
            return
        try:
            reader = self._idle.pop()
        except IndexError:
            reader = _Reader(self._connect, self._memory)
        try:
            reader.read(peer, pieces)
        except Exception as error:
            reason = str(error)  # Its traceback would keep the endpoint open.
        else:
            self._idle.append(reader)
            return
        del reader
        raise TransferError(reason)


class _Reader:
    """Small pieces that lie close together there come in one, and are dealt out on the host."""

    def __init__(self, connect: Connect, memory: Sequence[Tensor]) -> None:
        self._scratch = [torch.empty(_SCRATCH_BYTES, dtype=torch.uint8)] if memory[0].is_cpu else []
        self._endpoint = connect([*memory, *self._scratch])

    def read(self, peer: Rank, pieces: np.ndarray) -> None:
        is_small = (pieces[:, 2] < _PIECE_BYTES) & bool(self._scratch)
        if not is_small.all():
            self._endpoint.read(peer.address, pieces[~is_small])
        small = pieces[is_small]
        local, remote, sizes = small[np.argsort(small[:, 1])].T
        gaps = np.diff(remote) - sizes[:-1]
        regions = np.searchsorted(peer.regions, remote, "right")
        joins = (gaps >= 0) & (gaps < _PIECE_BYTES // 2) & (np.diff(regions) == 0)
        joins &= np.diff(remote // _RUN_BYTES) == 0
        ends = np.cumsum(sizes + np.append(0, gaps * joins)[: len(sizes)])
        first = 0
        while first < len(sizes):
            start = ends[first] - sizes[first]
            own = slice(first, int(np.searchsorted(ends, start + _SCRATCH_BYTES, "right")))
            stops = self._scratch[0].data_ptr() + ends[own] - start
            places = stops - sizes[own]
            (heads,) = np.nonzero(np.append(True, ~joins[first : own.stop - 1]))
            lengths = np.maximum.reduceat(stops, heads) - places[heads]
            runs = np.column_stack([places[heads], remote[own][heads], lengths])
            self._endpoint.read(peer.address, runs)
            for piece in np.column_stack([local[own], places, sizes[own]]).tolist():
                _copy(*piece)
            first = own.stop
