"""Caches from which each token picks the entries that it reads."""

import attrs
import numpy as np
from torch import Tensor

from vllm_cairn.caches import CacheShape
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch

__all__ = ["SparseCache", "TokenIndex"]


@attrs.frozen
class SparseCache(CacheShape):
    """The spec of such a cache. Its index is a `TokenIndex`."""

    compress_ratio: int = 1
    """Only the last of every so many tokens leaves an entry."""

    contiguous_entries = True


class TokenIndex(PageIndex):
    """The index of a `SparseCache`, which has `block_size // compress_ratio` entries in a block."""

    rows: Tensor
    """[tokens]: the row of each of this rank's tokens."""
    seen: Tensor
    """[tokens]: how many tokens of that row it may see. Padding sees none."""

    def __init__(
        self, device: Device, group: int, scheduler_block: int, block_size: int, causal: bool = True
    ) -> None:
        super().__init__(device, group, scheduler_block, block_size)
        self._sees_ahead = not causal
        self._by_token = self._zeros(2, device.settings.max_tokens)
        self.rows, self.seen = self._by_token

    def update(self, view: Batch) -> None:
        super().update(view)
        seen = np.array(self.host_lengths)[view.token_rows]
        if not self._sees_ahead:
            seen = np.minimum(seen, view.positions + 1)
        self._device.upload(np.array([view.token_rows, seen], np.int32), self._by_token)
