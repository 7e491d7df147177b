"""Copying experts between places, as the bytes of whatever format they are packed in."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_cairn.collectives import Group
from vllm_cairn.device import Device

_MOST_BYTES = 128 << 20  # That a rank sends, or receives, at once.


def move(
    tensors: Sequence[Tensor],
    pairs: Sequence[tuple[int, int]],
    held: int,
    group: Group,
    device: Device,
) -> None:
    """Copy from the first place of each pair to the second, all at once. Every rank calls this.

    Each rank has `held` places, and a run for each in every one of its `tensors`.
    """
    routes = sorted((source // held, target // held, source, target) for source, target in pairs)
    leaving = [(to, source % held) for by, to, source, _ in routes if by == group.rank]
    arriving = [(by, target % held) for by, to, _, target in routes if to == group.rank]
    senders = [by for by, *_ in routes]
    step = max(1, _MOST_BYTES // max(held, *map(senders.count, set(senders))))
    for tensor in tensors:
        with device.editing(tensor) as plain:
            # By columns, so that all of a part has left before any of it is overwritten.
            for part in plain.view(held, -1).view(torch.int8).split(step, dim=1):
                _exchange(part, leaving, arriving, group)


def _exchange(
    rows: Tensor, leaving: list[tuple[int, int]], arriving: list[tuple[int, int]], group: Group
) -> None:
    """Each entry has a peer and a row, and they are sorted by the peer."""
    sent, received = (rows.new_empty(len(each), rows.shape[1]) for each in (leaving, arriving))
    for number, (_, row) in enumerate(leaving):
        sent[number].copy_(rows[row])
    peers = [peer for peer, _ in arriving], [peer for peer, _ in leaving]
    inward, outward = ([each.count(rank) for rank in range(group.size)] for each in peers)
    dist.all_to_all_single(received, sent, inward, outward, group.handle)
    for number, (_, row) in enumerate(arriving):
        rows[row].copy_(received[number])
