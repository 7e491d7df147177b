"""Moving entries along their routes: straight into their blocks, or by way of a buffer."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import attrs
import numpy as np
from torch import Tensor

from vllm_cairn.device import Device
from vllm_cairn.planes import Plane
from vllm_cairn.states import write_blocks
from vllm_cairn_kv_transfer.handover._messages import Form, Rank
from vllm_cairn_kv_transfer.handover._routes import Pairing, Route, Source, merged
from vllm_cairn_kv_transfer.handover._transport import TransferError

BUFFER_BYTES = 64 << 20

Names = Sequence[tuple[str, int]]


@attrs.frozen
class Move:
    pairing: Pairing
    names: Names
    route: Route
    sources: Sequence[Source]


class Mover:
    """Loads call `move` on their own threads. What touches the device waits for `rearrange`."""

    def __init__(
        self,
        device: Device,
        me: Rank,
        planes: Mapping[str, Sequence[Plane]],
        buffer: Tensor,
        read: Callable[[Rank, np.ndarray], None],
    ) -> None:
        self._device, self._me, self._planes, self._buffer = device, me, planes, buffer
        self._read = read
        self._buffer_lock = threading.Lock()
        self._chores: queue.SimpleQueue[tuple[Callable[[], None], Future[Callable[[], object]]]]
        self._chores = queue.SimpleQueue()

    def move(self, moves: Iterable[Move]) -> Counter[str]:
        """Returns the bytes that it read, and how many of them went through the buffer."""
        direct: dict[int, tuple[Rank, list[np.ndarray]]] = {}
        buffered = 0
        for move in (each for each in moves if len(each.route.blocks)):
            own, theirs, (source, *others) = move.pairing.own, move.pairing.theirs, move.sources
            is_alike = not others and (own.shape, own.strides) == (theirs.shape, theirs.strides)
            if not (is_alike and (whole := move.route.whole_blocks())):
                buffered += sum(map(self._through_buffer, self._portions(move)))
                continue
            for owner, rank in enumerate(source.ranks):
                part = whole.where(whole.owners == owner)
                local = _addresses(self._me, move.names, own, part.blocks)
                remote = _addresses(rank, move.names, theirs, part.their_blocks)
                _, pieces = direct.setdefault(rank.number, (rank, []))
                pieces.append(_pieces(local, remote, own.bytes))
        total = sum(self._fetch(peer, np.concatenate(pieces)) for peer, pieces in direct.values())
        return Counter(loaded_bytes=total + buffered, rearranged_bytes=buffered)

    def fence(self) -> Callable[[], object]:
        """A function with which any thread can wait for what the device has been given so far."""
        return self._device.download(self._buffer[:1])

    def rearrange(self) -> None:
        """Called by the worker's thread, in each step."""
        with suppress(queue.Empty):
            chore, done = self._chores.get_nowait()
            try:
                chore()
                done.set_result(self.fence())
            except Exception as error:
                done.set_exception(error)

    def _fetch(self, peer: Rank, pieces: np.ndarray) -> int:
        if len(pieces):
            self._read(peer, merged(pieces))
        return int(pieces[:, 2].sum())

    def _portions(self, move: Move) -> Iterator[Move]:
        """Parts of it that fit the buffer. Each has all the entries of its blocks."""
        each = move.pairing.theirs.bytes * sum(len(blocks) for *_, blocks in _legs(move))
        if count := len(self._buffer) // each:
            for first in range(0, len(move.names), count):
                yield attrs.evolve(move, names=move.names[first : first + count])
            return
        blocks = np.unique(move.route.blocks)
        if len(blocks) == 1:
            raise TransferError(
                f"One block of {move.names[0][0]} is too large to be rearranged. "
                "Start both sides with the same layout of ranks."
            )
        is_early = move.route.blocks < blocks[len(blocks) // 2]
        for half in is_early, ~is_early:
            yield from self._portions(attrs.evolve(move, route=move.route.where(half)))

    def _through_buffer(self, move: Move) -> int:
        """Whole blocks are read, since a transport is slow with pieces as small as one head."""
        own, theirs, route, legs = move.pairing.own, move.pairing.theirs, move.route, _legs(move)
        count = sum(len(blocks) for *_, blocks in legs)
        targets, target = np.unique(route.blocks, return_inverse=True)
        # Places that the route leaves out get copies of one of its entries, which is finite.
        picks = np.full((len(targets), *own.shape[:2]), -1)
        rows = self._buffer.data_ptr() + np.arange(len(move.names))[:, None] * count * theirs.bytes
        with self._buffer_lock:
            before = 0
            for source, rank, chosen, blocks in legs:
                local = rows + (before + np.arange(len(blocks))) * theirs.bytes
                remote = _addresses(rank, move.names, theirs, blocks)
                self._fetch(rank, _pieces(local, remote, theirs.bytes))
                block = before + np.searchsorted(blocks, route.their_blocks[chosen])
                entry = block * theirs.shape[0] + route.their_offsets[chosen]
                place = target[chosen, None], route.offsets[chosen, None], source.heads
                picks[place] = entry[:, None] * theirs.shape[1] + source.their_heads
                before += len(blocks)
            picks[picks < 0] = picks.max()
            done: Future[Callable[[], object]] = Future()
            self._chores.put((partial(self._scatter, move, count, targets, picks), done))
            done.result()()
        return len(move.names) * count * theirs.bytes

    def _scatter(self, move: Move, count: int, targets: np.ndarray, picks: np.ndarray) -> None:
        theirs, upload = move.pairing.theirs, self._device.upload
        planes = [self._planes[name][number].data for name, number in move.names]
        read = self._buffer[: len(planes) * count * theirs.bytes].view(planes[0].dtype)
        block = theirs.bytes // read.itemsize
        read = read.as_strided((len(planes) * count, *theirs.shape), (block, *theirs.strides))
        heads = read.reshape(len(planes), -1, theirs.shape[2])
        picked = heads.index_select(1, upload(picks.ravel())).unflatten(1, picks.shape)
        order = 0, *sorted((1, 2, 3), key=planes[0].stride, reverse=True)
        blocks = upload(targets)
        for data, values in zip(planes, picked, strict=True):
            write_blocks(data.permute(order), blocks, values.permute(order))


def _legs(move: Move) -> list[tuple[Source, Rank, np.ndarray, np.ndarray]]:
    """What each rank gives: which of the route's entries, and the blocks that those lie in."""
    route = move.route
    return [
        (source, rank, chosen, np.unique(route.their_blocks[chosen]))
        for source in move.sources
        for owner, rank in enumerate(source.ranks)
        if (chosen := route.owners == owner).any()
    ]


def _addresses(rank: Rank, names: Names, form: Form, blocks: np.ndarray) -> np.ndarray:
    """[planes, blocks]"""
    starts = np.array([rank.planes[name][number][0] for name, number in names], np.int64)
    return np.asarray(starts[:, None] + blocks * form.stride)


def _pieces(local: np.ndarray, remote: np.ndarray, size: int) -> np.ndarray:
    return np.column_stack([local.ravel(), remote.ravel(), np.full(local.size, size)])
