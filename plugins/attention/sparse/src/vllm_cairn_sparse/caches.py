"""Caches from which each token picks the entries that it reads."""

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
    """The index of a `SparseCache`, which has `block_size // compress_ratio` entries in a block."""

    rows: Tensor
    """[tokens]: the row of each of this rank's tokens."""
    seen: Tensor
    """[tokens]: how many tokens of that row it may see. Padding sees none."""
    host_seen: np.ndarray

    def __init__(
        self, device: Device, group: int, scheduler_block: int, block_size: int, causal: bool = True
    ) -> None:
        super().__init__(device, group, scheduler_block, block_size)
        self._sees_ahead = not causal
        self._by_token = self._zeros(2, device.settings.max_tokens)
        self.rows, self.seen = self._by_token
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
        self.host_seen = seen
        self._device.upload(np.array([rows, seen], np.int32), self._by_token)

    def keys_seen(self, tokens: int) -> Tensor:
        return self.seen[:tokens]

    def entries_held(self, chosen: Tensor) -> Tensor:
        """The numbers on this rank of a request's `chosen` tokens, and -1 for another rank's."""
        if not self.is_sharded:
            return chosen
        return self._places.index_select(0, chosen.flatten() + 1).view(chosen.shape)
