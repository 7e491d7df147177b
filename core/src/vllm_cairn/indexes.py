"""Where a step's tokens are: in its rows, on other ranks, and in the paged caches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.device import Device
from vllm_cairn.step import SHORT_ROW, Batch, Row

__all__ = ["PageIndex", "RowIndex"]


class RowIndex(ABC):
    """Describes the current step's rows to the layers that share a cache's blocks.

    An index's tensors are int32 and never move, so a graph can read them. They have room for the
    largest step: the live rows are those before `query_starts` reaches the step's token count.
    """

    query_starts: Tensor
    """[rows + 1]: where each row's tokens start among the step's."""

    host_query_starts: list[int]

    view: Batch
    """The batch as this rank runs it."""

    longest_row: int
    """The most tokens in a row. A graph serves no longer row than it was captured with."""

    def __init__(self, device: Device, rows: int) -> None:
        self._device = device
        self.view = Batch()
        self.query_starts = self._zeros(rows + 1)
        self.host_query_starts = [0]
        self.longest_row = 0

    @abstractmethod
    def update(self, view: Batch) -> None:
        """Describe the step. The runner does this before each forward pass."""

    def joined(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Gather [this rank's tokens, ...] tensors into those for the whole batch.

        Without context parallelism it returns them as they are. A layer must cache only these.
        """
        return self.view.split.joined(*tensors) if self.view.split else tensors

    def own(self, x: Tensor) -> Tensor:
        """Select this rank's tokens from a tensor that covers the whole batch."""
        return self.view.split.own(x) if self.view.split else x

    def short_rows(self, limit: int) -> int:
        """How many rows come before the first that has more than `limit` tokens."""
        counts = np.diff(self.host_query_starts)
        return int(np.argmax(counts > limit)) if self.longest_row > limit else len(counts)

    def upload(self, values: np.ndarray) -> Tensor:
        """A tensor of these on the index's device."""
        return self._device.upload(values)

    def _take_rows(self, view: Batch, rows: Batch) -> None:
        self.view = view
        self._device.upload(rows.query_starts, self.query_starts)
        self.host_query_starts = rows.query_starts.tolist()
        self.longest_row = max(row.count for row in rows.rows)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._device.torch_device)


class PageIndex(RowIndex):
    """Where the current step's rows lie in the caches of one group of layers. It is a slot.

    A padding row has length 0, and its tokens have slot -1. Its blocks are all block 0, which
    belongs to no request.
    """

    blocks: Tensor
    """[rows, blocks]: each row's kernel blocks, in token order."""

    slots: Tensor
    """[tokens]: where each of the joined tokens goes, as block * block_size + offset."""

    lengths: Tensor
    """[rows]: each row's tokens in the cache, this step's included."""

    host_lengths: list[int]

    group: int
    """Which of a request's lists of `blocks` it reads."""

    block_span: int
    """How many positions of a request each of those covers, on all ranks together."""

    is_sharded = False
    """Whether other ranks hold some of each row. Attend then by `attend_short` and `read` alone."""

    short_limit = SHORT_ROW
    """The most tokens in a row that `attend_short` serves."""

    def __init__(
        self, device: Device, group: int, scheduler_block: int, block_size: int, causal: bool = True
    ) -> None:
        settings = device.settings
        # Over shards, each token of a short row is a row of the index.
        rows = settings.max_rows * (self.short_limit if self.is_sharded else 1)
        super().__init__(device, rows)
        self.block_size = block_size
        self._causal = causal
        self.group = group
        self._scheduler_block = scheduler_block
        self.block_span = scheduler_block
        if self.is_sharded:
            self.block_span *= settings.vllm_config.parallel_config.decode_context_parallel_size
        self._parts = np.arange(scheduler_block // block_size, dtype=np.int32)

        longest = max(settings.max_length, settings.max_tokens)
        self.blocks = self._zeros(rows, -(-longest // scheduler_block) * len(self._parts))
        self.slots = self._zeros(settings.max_tokens)
        self.lengths = self._zeros(rows)
        self.host_lengths = []

    def update(self, view: Batch) -> None:
        rows, whole = view, view.whole
        if not self._causal:  # Each row becomes its last token, which gets the heads of them all.
            rows = Batch(tuple(Row(r.kind, r.request, r.stop - 1, 1) for r in view.rows))
        rows = self.rows_held(rows)
        self._take_rows(view, rows)
        self.host_lengths = [0 if row.request is None else row.stop for row in rows.rows]
        owned = self._owned(rows)
        # Scheduler block b is made of the kernel blocks b * n to b * n + n - 1.
        table = (owned[:, :, None] * len(self._parts) + self._parts).reshape(len(owned), -1)

        places = self.places_held(whole.positions)
        column, offset = np.divmod(places, self._scheduler_block)
        blocks = (owned if whole is rows else self._owned(whole))[whole.token_rows, column]
        slots = blocks * self._scheduler_block + offset
        slots[(blocks == 0) | (places < 0)] = -1

        upload = self._device.upload
        upload(table, self.blocks)
        upload(slots, self.slots)
        upload(np.array(self.host_lengths, np.int32), self.lengths)

    @property
    def all_short(self) -> bool:
        """Whether `attend_short` serves the whole step."""
        return self.longest_row <= self.short_limit and not self.view.split

    def attend_short(self, attend: Callable[..., None], out: Tensor, *queries: Tensor) -> None:
        """Fill `out` with the short rows' attention over their whole cache, on whichever ranks.

        `attend(*queries, out, lse)` attends over this rank's part. If `lse` is not None, it fills
        that fp32 [tokens, heads] with the log of each softmax's denominator.
        """
        if self._causal:
            self.attend_held(attend, out, *queries)
            return
        rows, (_, heads, width) = len(self.view.rows), out.shape
        folded = (each.unflatten(0, (rows, -1)).transpose(1, 2).flatten(1, 2) for each in queries)
        result = out.new_empty(rows, len(out) // rows * heads, width)
        self.attend_held(attend, result, *folded)
        out.unflatten(0, (rows, -1)).copy_(result.unflatten(1, (heads, -1)).transpose(1, 2))

    # What a filling overrides if ranks share the cache out.

    def rows_held(self, view: Batch) -> Batch:
        """The index's rows. Each one's `stop` counts the tokens in this rank's cache."""
        return view

    def places_held(self, positions: np.ndarray) -> np.ndarray:
        """Where these positions of a request are among its tokens on this rank, or else -1."""
        return positions

    def attend_held(
        self, attend: Callable[..., None], out: Tensor, *queries: Tensor, lse: Tensor | None = None
    ) -> None:
        """`attend_short`, for queries that match the index's rows. It can fill an `lse` too."""
        attend(*queries, out, lse)

    def keys_seen(self, tokens: int) -> Tensor:
        """For each of so many queries of `attend_held` over a shard, the keys that it has here."""
        return self.lengths[:tokens]

    def read(self, cache: Any, row: int, start: int, stop: int) -> Sequence[Tensor]:
        """A `PagedCache`'s keys and values of a row's positions, in any order if it is sharded."""
        held: Sequence[Tensor] = cache.held(row, start, stop)
        return held

    def read_all(self, cache: Any, spans: Sequence[tuple[int, int, int]]) -> Sequence[Tensor]:
        """What `read` gives for each row, start and stop, one span after another."""
        if len(spans) == 1:
            return self.read(cache, *spans[0])
        if self.is_sharded:
            parts = zip(*(self.read(cache, *each) for each in spans), strict=True)
            return [torch.cat(part) for part in parts]
        width = self.blocks.shape[1] * self.block_size
        places = np.concatenate([row * width + np.arange(*ends) for row, *ends in spans])
        columns, offsets = self.upload(np.stack(np.divmod(places, self.block_size)))
        found: Sequence[Tensor] = cache.at(self.blocks.view(-1)[columns].long(), offsets)
        return found

    def _owned(self, batch: Batch) -> np.ndarray:
        """[rows, blocks]: the scheduler's blocks."""
        widest = max(1, -(-max(row.stop for row in batch.rows) // self._scheduler_block))
        owned = np.zeros((len(batch.rows), widest), np.int32)
        for number, row in enumerate(batch.rows):
            if row.request is not None:
                blocks = row.request.blocks[self.group][:widest]
                owned[number, : len(blocks)] = blocks
        return owned
