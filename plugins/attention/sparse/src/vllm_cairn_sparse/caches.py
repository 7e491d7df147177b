"""Caches from which each token picks the entries that it reads."""

from __future__ import annotations

import math

import attrs
import numpy as np
from torch import Tensor

from vllm_cairn.caches import CacheShape
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch

__all__ = ["BlockCache", "SparseCache", "TokenIndex"]


@attrs.frozen
class SparseCache(CacheShape):
    """The spec of such a cache. Its index is a `TokenIndex`."""

    compress_ratio: int = 1
    """Only the last of every so many tokens leaves an entry."""

    may_be_sharded: bool = False
    """Whether its layer attends by `attend_held`. If not, each rank keeps all of its entries."""

    contiguous_entries = True


@attrs.frozen
class BlockCache(CacheShape):
    """The spec of keys and values by head, of which each token reads some blocks."""

    selected_block: int = attrs.field(kw_only=True)
    """The tokens in such a block. The kernels' blocks divide it."""


class TokenIndex(PageIndex):
    """The index of a `SparseCache`, which has `block_size // compress_ratio` entries in a block.

    A `window`'s blocks are small, and most are long gone. So `blocks` and `seen` then count from a
    multiple of it shortly before each row's first token, and do not grow with the context.
    """

    rows: Tensor
    """[tokens]: the row of each of this rank's tokens."""
    seen: Tensor
    """[tokens]: how many tokens of that row it may see. Padding sees none."""
    host_seen: np.ndarray

    def __init__(
        self,
        device: Device,
        group: int,
        scheduler_block: int,
        block_size: int,
        causal: bool = True,
        window: int | None = None,
    ) -> None:
        super().__init__(device, group, scheduler_block, block_size)
        self._sees_ahead, self._window = not causal, window
        if window:
            self._stride = math.lcm(window, scheduler_block)
            reach = -(-(device.settings.max_tokens + window + self._stride) // scheduler_block)
            columns = min(reach * len(self._parts), self.blocks.shape[1])
            self.blocks = self._zeros(len(self.blocks), columns)
        self.rows, self.seen = self._zeros(2, device.settings.max_tokens)
        if self.is_sharded:
            longest = max(device.settings.max_length, device.settings.max_tokens)
            places = self.places_held(np.arange(longest + device.settings.max_drafts))
            self._counts = np.cumsum(places >= 0)
            self._places = device.upload(np.append(-1, places).astype(np.int32))

    def update(self, view: Batch) -> None:
        super().update(view)
        rows = np.repeat(np.arange(len(self.host_lengths)), np.diff(self.host_query_starts))
        seen = np.array(self.host_lengths)[rows]
        if not self._sees_ahead:
            so_far = self._counts[view.positions] if self.is_sharded else view.positions + 1
            seen = np.minimum(seen, so_far)
        if self._window:
            seen -= np.minimum(seen, self._forgotten(view)[rows])
        self.host_seen = seen
        self._device.upload(rows.astype(np.int32), self.rows)
        self._device.upload(seen.astype(np.int32), self.seen)

    def of_run(self, tokens: int) -> TokenIndex | None:
        """If the tensor-parallel ranks each take a run of a step's `tokens`, this one's index."""
        return None

    def places_held(self, positions: np.ndarray) -> np.ndarray:
        if not self._window:
            return super().places_held(positions)
        whole = self.view.whole
        places: np.ndarray = positions - self._forgotten(whole)[whole.token_rows]
        return places

    def keys_seen(self, tokens: int) -> Tensor:
        return self.seen[:tokens]

    def entries_held(self, chosen: Tensor) -> Tensor:
        """The numbers on this rank of a request's `chosen` tokens, and -1 for another rank's."""
        if not self.is_sharded:
            return chosen
        return self._places.index_select(0, chosen.flatten() + 1).view(chosen.shape)

    def _forgotten(self, batch: Batch) -> np.ndarray:
        """For each row, the tokens before those that count."""
        starts = np.array([row.start for row in batch.rows]) + 1 - (self._window or 0)
        forgotten: np.ndarray = np.maximum(starts, 0) // self._stride * self._stride
        return forgotten

    def _owned(self, batch: Batch) -> np.ndarray:
        if not self._window:
            return super()._owned(batch)
        size, rows = self._scheduler_block, batch.rows
        spans = [
            slice(first // size, -(-row.stop // size))
            for row, first in zip(rows, self._forgotten(batch).tolist(), strict=True)
        ]
        owned = np.zeros((len(rows), max(span.stop - span.start for span in spans)), np.int32)
        for own, row, span in zip(owned, rows, spans, strict=True):
            if row.request is not None:
                blocks = row.request.blocks[self.group][span]
                own[: len(blocks)] = blocks
        return owned
