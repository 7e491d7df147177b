"""What the scheduler asks of the workers."""

from collections.abc import Callable, Iterator, Set
from typing import Any

import attrs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata


@attrs.frozen
class Blocks:
    """Some of one group's, and where the tier has each."""

    group: int
    numbers: list[int]
    places: list[Any]


@attrs.frozen
class Job:
    number: int
    request: str
    blocks: list[Blocks]


@attrs.frozen
class Orders(KVConnectorMetadata):
    saves: list[Job]
    loads: list[Job]
    due: Set[int]
    """The jobs whose memory this step may overwrite."""
    failed: Set[str]
    """The requests that have just ended with an error. Their blocks may hold anything."""


def paired(
    device: Any, tier: Any, config: Any, place: Callable[[Any, int], Any]
) -> Iterator[Blocks]:
    """Match vLLM's list of a job's blocks with that of its chunks. Both go group by group."""
    numbers, size = iter(device.block_ids.tolist()), config.blocks_per_chunk
    groups = config.kv_group_configs, device.group_sizes, device.block_indices
    names, name = iter(tier.chunk_ids), None
    for group, count, first in zip(*groups, strict=True):
        blocks = Blocks(group.group_idx, [], [])
        for position in range(first, first + count):
            if position == first or not position % size:
                name = next(names)
            if number := next(numbers):  # Block 0 stands for one that a window has left.
                blocks.numbers.append(number)
                blocks.places.append(place(name, position % size))
        yield blocks
