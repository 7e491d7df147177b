"""Entries reach their places between any two layouts. Plain loops put them there on both sides."""

import ctypes
import itertools
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch

from vllm_cairn.planes import Plane
from vllm_cairn_kv_transfer.handover import TransferError, Transport, _routes
from vllm_cairn_kv_transfer.handover._messages import Rank
from vllm_cairn_kv_transfer.handover._mover import Move, Mover
from vllm_cairn_kv_transfer.handover._rank import form_of
from vllm_cairn_kv_transfer.handover._readers import Readers
from vllm_cairn_testkit.devices import plain_device

TOKENS, HEADS, WIDTH, BLOCKS, LAYERS = 75, 4, 6, 14, ("first", "second")
TRUTH = {name: torch.randn(TOKENS, HEADS, WIDTH) for name in LAYERS}


@attrs.frozen
class Layout:
    ranks: int = 1
    shards: int = 1
    run: int = 1
    block: int = 16
    kernel_block: int = 8
    order: str = "thw"
    width: int = WIDTH


class Engine:
    def __init__(self, layout, seed):
        self.layout, self.table = layout, random.Random(seed).sample(range(1, BLOCKS), 10)
        self.heads = max(1, HEADS // layout.ranks)
        self.planes = [{name: [self._plane()] for name in LAYERS} for _ in range(layout.ranks)]
        self.ranks = list(map(self._rank, range(layout.ranks)))

    def _plane(self):
        layout = self.layout
        extent = {"t": layout.kernel_block, "h": self.heads, "w": layout.width}
        blocks = BLOCKS * layout.block // layout.kernel_block
        # Every other block is another plane's, as where keys and values alternate.
        stored = torch.full((blocks, 2, *map(extent.get, layout.order)), torch.nan)[:, 0]
        data = stored.permute(0, *(1 + layout.order.index(axis) for axis in "thw"))
        return Plane(data, 0, SimpleNamespace(is_sharded=layout.shards > 1))

    def _rank(self, number):
        shards, first = self.layout.shards, number - number % self.layout.shards
        planes = {
            name: [(own.data.data_ptr(), form_of(name, own, BLOCKS, shards))]
            for name, (own,) in self.planes[number].items()
        }
        sharers = list(range(first, first + shards))
        return Rank(number, b"", [], number, self.layout.ranks, sharers, self.layout.run, planes)

    def entries(self):
        """Each token's entry on each rank that keeps it, and what belongs there."""
        layout = self.layout
        for rank, name in itertools.product(range(layout.ranks), LAYERS):
            own = [
                t for t in range(TOKENS) if t // layout.run % layout.shards == rank % layout.shards
            ]
            head = rank * HEADS // layout.ranks
            for place, token in enumerate(own):
                slot = self.table[place // layout.block] * layout.block + place % layout.block
                entry = self.planes[rank][name][0].data[divmod(slot, layout.kernel_block)]
                yield token, entry, TRUTH[name][token, head : head + self.heads]


def read(peer, pieces):
    for local, remote, size in pieces.tolist():
        ctypes.memmove(local, remote, size)


def transfer(there, here, start=0, buffer_bytes=1 << 20, spread=0.3):
    prefiller, decoder, rearranged = Engine(there, 0), Engine(here, 1), 0
    for _, entry, value in prefiller.entries():
        entry.copy_(value)
    buffer, tables = (
        torch.zeros(buffer_bytes, dtype=torch.uint8),
        ([decoder.table], [prefiller.table]),
    )
    for me, planes in zip(decoder.ranks, decoder.planes, strict=True):
        mover = Mover(plain_device(1, 1, 1), me, planes, buffer, read)
        (pairing,) = _routes.pairings(me, prefiller.ranks)
        route = _routes.route(pairing, me, tables, range(start, TOKENS))
        move = Move(pairing, pairing.names, route, list(_routes.sources(pairing, me, spread)))
        with ThreadPoolExecutor(1) as thread:
            moving = thread.submit(mover.move, [move])
            while not moving.done():
                mover.rearrange()
                os.sched_yield()
        rearranged += moving.result()["rearranged_bytes"]
    for token, entry, value in decoder.entries():
        assert entry.equal(value) if token >= start else entry.isnan().all()
    return rearranged


LAYOUTS = [
    Layout(),
    Layout(2, order="hwt"),
    Layout(4, block=32, kernel_block=32),
    Layout(8),
    Layout(8, shards=2),
    Layout(8, shards=2, run=16, order="htw"),
]


@pytest.mark.parametrize(("there", "here"), list(itertools.product(LAYOUTS, LAYOUTS)))
def test_between_any_two_layouts(there, here):
    rearranged = transfer(there, here, spread=random.Random(repr((there, here))).random())
    assert there != here or not rearranged


def test_a_prefix_that_the_decoder_has_is_left_alone():
    assert not transfer(Layout(), Layout(), start=32)
    assert transfer(Layout(4), Layout(2), start=32)


def test_through_a_buffer_that_takes_a_little_at_a_time():
    assert transfer(Layout(8, shards=2), Layout(), buffer_bytes=2048) > 4 * 2048
    with pytest.raises(TransferError, match="too large"):
        transfer(Layout(8, shards=2), Layout(), buffer_bytes=512)


def test_caches_of_another_form_are_named():
    with pytest.raises(TransferError, match=r"first .*\[8, 4, 6\] there, and float32\[8, 4, 4\]"):
        transfer(Layout(), Layout(width=4))


def test_pieces_are_joined_only_where_both_sides_adjoin():
    pieces = np.array([[10, 110, 5], [0, 100, 10], [15, 200, 5], [30, 205, 1]])
    assert _routes.merged(pieces).tolist() == [[0, 100, 15], [15, 200, 5], [30, 205, 1]]


def test_an_endpoint_is_gone_before_its_failure_is_known():
    alive = weakref.WeakSet()

    class Failing(Transport):
        def __init__(self, memory):
            alive.add(self)

        def read(self, peer, pieces):
            raise OSError("The peer is silent.")

    readers = Readers(Failing, [torch.zeros(1)])
    with pytest.raises(TransferError, match="silent") as _kept:
        readers.read(SimpleNamespace(address=b""), np.full((1, 3), 1 << 20))
    assert set(alive) == {readers.served}


def test_small_pieces_in_any_order_come_in_few_reads():
    size, count, asked = 20_000, 2000, []
    there = torch.randint(256, (count, size), dtype=torch.uint8)
    here, chosen = torch.zeros_like(there), torch.randperm(count)[: count - 100]

    class Counting(Transport):
        def __init__(self, memory):
            pass

        def read(self, peer, pieces):
            asked.extend(pieces.tolist())
            read(peer, pieces)

    local, remote = (
        here.data_ptr() + size * np.arange(len(chosen)),
        there.data_ptr() + size * chosen,
    )
    regions = [there.data_ptr(), edge := there[700].data_ptr()]
    pieces = np.column_stack([local, remote, np.full(len(chosen), size)])
    Readers(Counting, [here]).read(SimpleNamespace(address=b"", regions=regions), pieces)
    assert here[: len(chosen)].equal(there[chosen])
    assert not here[len(chosen) :].any()
    assert len(asked) < count / 15
    assert not any(start < edge < start + length for _, start, length in asked)
