"""Experts that are spread over the ranks of all engines, and three ways of reaching them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group, get_ep_group, get_pcp_group

from vllm_cairn.capture import outside_graph
from vllm_cairn.collectives import Group, padded, sibling
from vllm_cairn.device import Device
from vllm_cairn_ep._options import ExpertOptions
from vllm_cairn_ep.ops import exchange_on_device
from vllm_cairn_moe import ops
from vllm_cairn_moe.placement import GroupedProduct, Placement, Shared

__all__ = ["Ranks", "SpreadExperts"]

# Beyond this, sending every token to every rank costs more than one wait for the host.
_MOST_GATHERED = 256


@attrs.frozen
class Ranks:
    """What all layers have in common."""

    device: Device
    everyone: Group
    spare: Group
    """The same ranks, for a device's own exchange."""
    sources: tuple[Group, ...]
    """The groups in which tokens differ, besides that of sharded tokens."""
    by_expert: bool
    exchange: str

    @classmethod
    def of(cls, device: Device) -> Ranks:
        everyone = Group.of(get_ep_group())
        spare = sibling(get_ep_group(), "cairn_experts")
        sources = Group.of(get_pcp_group()), Group.of(get_dp_group())
        by_expert = device.settings.vllm_config.parallel_config.enable_expert_parallel
        return cls(
            *(device, everyone, attrs.evolve(everyone, handle=spare)),
            tuple(group for group in sources if group.size > 1),
            by_expert,
            device.settings.options(ExpertOptions).expert_exchange if by_expert else "all_gather",
        )


class SpreadExperts(Placement):
    """A slot. There are `places` for experts among the ranks, and `answer` is told those chosen.

    Here each expert has the place of its own number.
    """

    own: range
    """The places on this rank."""

    most_tokens: int
    """In any engine's view of the current step, before tokens are sharded."""

    def __init__(self, count: int, ranks: Ranks) -> None:
        super().__init__(count)
        self._ranks, everyone = ranks, ranks.everyone
        self.places, self.own = count, range(count)
        self._edges = [count * rank // everyone.size for rank in range(everyone.size + 1)]
        self._sources = (everyone,) if self.shards.size > 1 else ranks.sources
        self.slicing = Group() if ranks.by_expert else everyone
        if ranks.by_expert:
            self.held = self.own = range(*self._edges[everyone.rank : everyone.rank + 2])
        self.exchanges: Counter[str] = Counter()

    def answer(self, choices: Sequence[Tensor], run: GroupedProduct, shared: Shared) -> Tensor:
        wanted = self._ranks.exchange
        if not self._sources and wanted != "all_to_all":
            return self.answer_here(choices, run, shared)  # Every rank has all the tokens.
        total = None if wanted == "all_gather" else self._by_sending(choices, run, shared)
        if total is not None:
            return total
        total = self._by_gathering(choices, run)
        return total + shared() if shared else total

    def answer_here(
        self, choices: Sequence[Tensor], run: GroupedProduct, shared: Shared = None
    ) -> Tensor:
        return ops.answer_held(choices, run, self.own, self.places, shared)

    def _by_gathering(self, choices: Sequence[Tensor], run: GroupedProduct) -> Tensor:
        self.exchanges["all_gather_exchanges"] += 1
        (x, weights, chosen), most = choices, -(-self.most_tokens // self.shards.size)
        choices = padded(x, most), padded(weights, most), padded(chosen, most, self.places)
        for group in self._sources:
            choices = group.all_gather_rows(*choices)
        total = self.answer_here(choices, run)
        for group in reversed(self._sources):
            total = group.reduce_scatter(total)
        return total[: len(x)]

    def _by_sending(
        self, choices: Sequence[Tensor], run: GroupedProduct, shared: Shared
    ) -> Tensor | None:
        """Each token goes to its own experts alone. None if gathering is the better way."""
        tokens = len(choices[0])
        # Tensor-parallel ranks that have the same tokens each send a run of them.
        alike = Group() if self.shards.size > 1 else self.tensor
        each = -(-tokens // alike.size)
        first = alike.rank * each
        own = [part[min(first, tokens - 1) :][:each] for part in choices]  # One, if only as filler.

        sums, forced = None, self._ranks.exchange == "all_to_all"
        if not forced and self.places % self._ranks.everyone.size == 0:
            most = -(-self.most_tokens // self.tensor.size)
            sums = exchange_on_device(own, run, self.places, most, self._ranks.spare)
        if sums is None:
            if not forced and self.most_tokens <= _MOST_GATHERED:
                return None
            self.exchanges["all_to_all_exchanges"] += 1
            outside_graph(self._all_to_all, run, sums := torch.empty_like(own[0]), *own)
        if alike.size == 1:
            return sums + shared() if shared else sums
        part = shared() if shared else torch.zeros_like(choices[0])
        if first < tokens:
            part[first : first + each].add_(sums)
        return part

    def _all_to_all(
        self, run: GroupedProduct, out: Tensor, x: Tensor, weights: Tensor, chosen: Tensor
    ) -> None:
        device, everyone, held = self._ranks.device, self._ranks.everyone, self.own
        rows, places, counts = ops.dispatch(x, chosen, self.places)
        (table,) = device.download(everyone.all_gather(counts[None]))()
        leaving = [int(table[everyone.rank, a:b].sum()) for a, b in pairwise(self._edges)]
        by_source = table[:, held.start : held.stop]
        arriving = by_source.sum(axis=1).tolist()

        rows = self._send(rows, leaving, arriving)
        if len(rows):  # They come by source and then by expert.
            numbers = np.tile(np.arange(len(held), dtype=np.int32), everyone.size)
            experts = device.upload(np.repeat(numbers, by_source.flatten())[:, None])
            rows, back, counts = ops.dispatch(rows, experts, len(held))
            rows = run(rows, counts).index_select(0, back)
        out.copy_(ops.combine(self._send(rows, arriving, leaving), places, weights, None))

    def _send(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(arriving), rows.shape[1])
        dist.all_to_all_single(arrived, rows, arriving, leaving, self._ranks.everyone.handle)
        return arrived
