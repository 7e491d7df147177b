"""The index of a cache whose tokens are dealt out among ranks, in runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_dcp_group

from vllm_cairn.caches import PagedCache
from vllm_cairn.collectives import Group, padded, tensor_group
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch, Row
from vllm_cairn_dcp.ops import merge_attention

# For a shard without keys. It is finite, because padding has no keys on any.
NO_LSE = -1e30


class ShardedIndex(PageIndex):
    """A short row's queries go to the shards. A long row has more queries, so its cache comes."""

    is_sharded = True

    def __init__(self, device: Device, *arguments: Any) -> None:
        self.short_limit = 1 + device.settings.max_drafts
        super().__init__(device, *arguments)
        parallel = device.settings.vllm_config.parallel_config
        self._run = max(1, parallel.cp_kv_cache_interleave_size)
        self._ranks = self._other_heads = Group.of(get_dcp_group())
        # Ranks that differ only in their share of a prompt have the same heads.
        if (prefill := parallel.prefill_context_parallel_size) > 1:
            self._other_heads = tensor_group() if self._ranks.size > prefill else Group()

    def rows_held(self, view: Batch) -> Batch:
        """A shard has no simple causal mask, so each token of a short row is a row of its own."""
        short = 0
        for row in view.whole.rows:
            if row.count > self.short_limit:
                break
            short += 1

        def ending_at(stop: int, count: int, row: Row) -> Row:
            return Row(row.kind, row.request, self._held(stop, self._ranks.rank) - count, count)

        rows = [
            ending_at(position + 1, 1, row)
            for row in view.rows[:short]
            for position in range(row.start, row.stop)
        ]
        return Batch((*rows, *(ending_at(row.stop, row.count, row) for row in view.rows[short:])))

    def places_held(self, positions: np.ndarray) -> np.ndarray:
        run, offset = np.divmod(positions, self._run)
        turn, owner = np.divmod(run, self._ranks.size)
        return np.where(owner == self._ranks.rank, turn * self._run + offset, -1)

    def attend_held(
        self, attend: Callable[..., None], out: Tensor, *queries: Tensor, lse: Tensor | None = None
    ) -> None:
        holders, (tokens, heads, width) = self._other_heads, out.shape
        queries = tuple(
            each.unflatten(0, (holders.size, tokens)).transpose(0, 1).flatten(1, 2)
            for each in holders.all_gather_rows(*queries)
        )
        result = out.new_empty(tokens, holders.size * heads, width)
        sums = out.new_empty(result.shape[:2], dtype=torch.float32)
        attend(*queries, result, sums)

        empty = self.keys_seen(tokens)[:, None] == 0
        parts = result.masked_fill(empty[..., None], 0), sums.masked_fill(empty, NO_LSE)
        by_holder = (part.unflatten(1, (holders.size, heads)).transpose(0, 1) for part in parts)
        by_rank = (torch.cat([part] * (self._ranks.size // holders.size)) for part in by_holder)
        results, lses = self._ranks.all_to_all(*by_rank)
        out.copy_(merge_attention(results, lses))
        if lse is not None:
            lse.copy_(lses.logsumexp(0))

    def read(self, cache: PagedCache, row: int, start: int, stop: int) -> Sequence[Tensor]:
        ranks = self._ranks
        spans = [(self._held(start, rank), self._held(stop, rank)) for rank in range(ranks.size)]
        counts = [last - first for first, last in spans]
        most = max(counts)
        shares = (padded(each, most) for each in cache.held(row, *spans[ranks.rank]))
        return [
            torch.cat([each[rank * most :][:count] for rank, count in enumerate(counts)])
            for each in ranks.all_gather_rows(*shares)
        ]

    def _held(self, length: int, rank: int) -> int:
        """How many of a request's first `length` tokens that rank has."""
        turns, rest = divmod(length, self._run * self._ranks.size)
        return turns * self._run + min(max(rest - rank * self._run, 0), self._run)
