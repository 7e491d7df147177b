"""Paged caches: what a layer declares, how a device stores it, and where a step's tokens are."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs
import numpy as np
import torch

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.step import Batch


@attrs.frozen
class CacheShape:
    """What a layer keeps per token: for each of `heads`, a key and a value.

    With a `window`, the layer reads only that many of the latest tokens, and the scheduler may
    free the blocks before them.
    """

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window: int | None = None

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


@attrs.frozen
class CacheLayout:
    """How a device wants a cache in memory.

    `block_size` is the tokens per kernel block, and divides the scheduler's block size. The two
    orders name a block's dimensions, outermost first: t(oken), h(ead) and w(idth). With `apart`,
    all keys are contiguous and so are all values; otherwise each block's values follow its keys.
    """

    block_size: int
    key_order: str = "thw"
    value_order: str = "thw"
    apart: bool = False


@attrs.frozen
class PagedCache:
    """One layer's keys and values, seen as [blocks, tokens, heads, width] whatever the layout."""

    keys: torch.Tensor
    values: torch.Tensor
    index: PageIndex


class PagedLayer:
    """Gives a module of the model a paged cache."""

    cache_shape: CacheShape
    """The cache that this layer needs. Set it in the constructor."""

    cache: PagedCache
    """That cache, which core sets before the first step."""


def lay_out_pages(
    pages: torch.Tensor, shape: CacheShape, layout: CacheLayout, block_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values over `pages`, which is [scheduler blocks, bytes]."""
    blocks = len(pages) * block_size // layout.block_size
    sizes = [layout.block_size * shape.heads * w for w in (shape.key_width, shape.value_width)]
    elements = pages.view(shape.dtype).flatten()
    assert len(elements) == blocks * sum(sizes), "the pages are of another size"
    if layout.apart:
        keys, values = elements.split([blocks * size for size in sizes])
    else:
        keys, values = elements.view(blocks, -1).split(sizes, dim=1)

    def arrange(part: torch.Tensor, order: str, width: int) -> torch.Tensor:
        extent = {"t": layout.block_size, "h": shape.heads, "w": width}
        stored = [extent[name] for name in order]
        return part.view(blocks, *stored).permute(0, *(1 + order.index(name) for name in "thw"))

    return (
        arrange(keys, layout.key_order, shape.key_width),
        arrange(values, layout.value_order, shape.value_width),
    )


class RowIndex:
    """The current step's rows.

    An index's tensors are int32 and never move, so a graph can read them. They have room for the
    largest step: the live rows are those before `query_starts` reaches the step's token count.
    """

    query_starts: torch.Tensor
    """[rows + 1]: where each row's tokens start among the step's."""

    host_query_starts: list[int]

    longest_row: int
    """The most tokens in a row. A graph serves no longer row than it was captured with."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.query_starts = self._zeros(device.settings.max_requests + 2)  # One row is padding.
        self.host_query_starts = [0]
        self.longest_row = 0

    def update(self, view: Batch) -> None:
        """Describe the rows of `view`. The runner does this before each forward pass."""
        self._device.upload(view.query_starts, self.query_starts)
        self.host_query_starts = view.query_starts.tolist()
        self.longest_row = max(row.count for row in view.rows)

    def short_rows(self, limit: int) -> int:
        """How many rows come before the first that has more than `limit` tokens."""
        counts = np.diff(self.host_query_starts)
        return int(np.argmax(counts > limit)) if self.longest_row > limit else len(counts)

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._device.torch_device)


class PageIndex(RowIndex):
    """Where the current step's rows lie in the caches of one group of layers.

    A padding row has length 0, and its tokens have slot -1. Its blocks are all block 0, which
    belongs to no request.
    """

    blocks: torch.Tensor
    """[rows, blocks]: each row's kernel blocks, in token order."""

    slots: torch.Tensor
    """[tokens]: where each of the step's tokens goes, as block * block_size + offset."""

    lengths: torch.Tensor
    """[rows]: each row's tokens in the cache, this step's included."""

    host_lengths: list[int]

    def __init__(self, device: Device, group: int, scheduler_block: int, block_size: int) -> None:
        super().__init__(device)
        self.block_size = block_size
        self._group = group
        self._scheduler_block = scheduler_block
        self._parts = np.arange(scheduler_block // block_size, dtype=np.int32)

        settings = device.settings
        rows = settings.max_requests + 1
        longest = max(settings.max_length, settings.max_tokens)
        self.blocks = self._zeros(rows, -(-longest // scheduler_block) * len(self._parts))
        self.slots = self._zeros(settings.max_tokens)
        self.lengths = self._zeros(rows)
        self.host_lengths = []

    def update(self, view: Batch) -> None:
        super().update(view)
        lengths = [0 if row.request is None else row.stop for row in view.rows]
        widest = -(-max(row.stop for row in view.rows) // self._scheduler_block)
        owned = np.zeros((len(lengths), widest), np.int32)
        for number, row in enumerate(view.rows):
            if row.request is not None:
                blocks = row.request.blocks[self._group][:widest]
                owned[number, : len(blocks)] = blocks
        column, offset = np.divmod(view.positions, self._scheduler_block)
        slots = owned[view.token_rows, column] * self._scheduler_block + offset
        slots[np.array(lengths)[view.token_rows] == 0] = -1
        # Scheduler block b is made of the kernel blocks b * n to b * n + n - 1.
        table = (owned[:, :, None] * len(self._parts) + self._parts).reshape(len(lengths), -1)

        upload = self._device.upload
        upload(table, self.blocks)
        upload(slots, self.slots)
        upload(np.array(lengths, np.int32), self.lengths)
        self.host_lengths = lengths
