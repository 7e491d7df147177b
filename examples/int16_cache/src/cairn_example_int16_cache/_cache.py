"""What a layer declares, what it is given, and the kind that makes the one of the other."""

import attrs
import torch
from torch import Tensor

from vllm_cairn import StartupError
from vllm_cairn.cache_kinds import Allocation, CacheKind
from vllm_cairn.indexes import PageIndex


@attrs.frozen
class Int16Spec:
    heads: int
    width: int


@attrs.frozen
class Int16Cache:
    codes: Tensor
    """int16 [slots, heads, width]."""
    scales: Tensor
    """fp32 [slots, heads, 1]."""
    index: PageIndex

    def write(self, entries: Tensor) -> None:
        slots = self.index.slots[: len(entries)].long().clamp(min=0)  # Padding goes to block 0.
        scales = entries.abs().amax(2, keepdim=True).clamp(min=1e-30) / 32767
        self.codes[slots], self.scales[slots] = (entries / scales).round().short(), scales

    def read(self, row: int, length: int) -> Tensor:
        seen, size = torch.arange(length, device=self.codes.device), self.index.block_size
        slots = self.index.blocks[row, seen // size].long() * size + seen % size
        return self.codes[slots] * self.scales[slots]


class Int16Kind(CacheKind):
    def regions(self, spec: Int16Spec, block_size: int) -> tuple[int, int]:
        return block_size * spec.heads * spec.width * 2, block_size * spec.heads * 4

    def bind(self, allocation: Allocation) -> PageIndex:
        if (index := self.page_index(allocation)).is_sharded:
            raise StartupError("This cache cannot be shared out.", "Start without DCP.")
        for page, codes, scales in zip(allocation.pages, *allocation.regions, strict=True):
            page.layers[0].cache = Int16Cache(
                codes.view(torch.int16).view(-1, page.spec.heads, page.spec.width),
                scales.view(torch.float32).view(-1, page.spec.heads, 1),
                index,
            )
        return index
