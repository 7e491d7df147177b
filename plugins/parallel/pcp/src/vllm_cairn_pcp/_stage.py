"""The stage that gives this rank its share of a step, and puts the results together."""

from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist
from vllm.distributed import get_pcp_group

from vllm_cairn.collectives import Group
from vllm_cairn.device import Device
from vllm_cairn.step import Batch, Stage
from vllm_cairn_pcp._split import HeadAndTail, is_cut


class ContextStage(Stage):
    # Outermost: all else works on this rank's tokens, and a pipeline passes only those on.
    order = 100

    def __init__(self, device: Device, has_head: bool) -> None:
        self._device = device
        self._has_head = has_head
        self._group = Group.of(get_pcp_group())
        self._counts: Counter[str] = Counter(split_tokens=0, split_tokens_here=0)

    def lay_out(self, batch: Batch, proceed: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        group = self._group
        # This far out, only a rehearsal has peers.
        if any(is_cut(row, group.size, batch.peers.prompts) for row in batch.rows):
            split = HeadAndTail(batch, group, self._device.upload)
            hidden = proceed(view := split.view())
            self._counts.update(split_tokens=batch.size, split_tokens_here=view.size)
            return split.joined(hidden)[0] if self._has_head else hidden
        hidden = proceed(batch)
        if self._has_head:
            # Each rank samples. If rounding tipped one's choice, its cache would go its own way.
            dist.broadcast(hidden := hidden.contiguous(), group=group.handle, group_src=0)
        return hidden

    def statistics(self) -> dict[str, int]:
        return dict(self._counts)
