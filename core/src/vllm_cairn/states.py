"""Recurrent state: what a layer declares, and where a step's rows keep theirs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np
import torch

from vllm_cairn.indexes import RowIndex

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.step import Batch


@attrs.frozen
class StatePart:
    """One tensor of what a layer keeps per request."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@attrs.frozen
class States:
    """One layer's parts, each as [blocks, *shape]. A block is contiguous; the blocks may not be."""

    parts: tuple[torch.Tensor, ...]
    index: StateIndex


class RecurrentLayer:
    """Gives a module of the model a state for each request."""

    state_parts: tuple[StatePart, ...]
    """Set it in the constructor, with the largest part first."""

    states: States
    """Core sets it before the first step."""


class StateIndex(RowIndex):
    """Where the current step's rows keep their state, for one group of layers.

    A layer reads a row's state from its block, and writes it back there. By then the block holds
    zeros for a request's first token, and otherwise the state after the row's earlier tokens.
    The rows are those of the whole step, so the layer works on `joined` tokens.
    """

    blocks: torch.Tensor
    """int32 [rows], which never moves. Padding has block 0, and must leave it as it is."""

    host_blocks: list[int]

    def __init__(
        self, device: Device, group: int, block_size: int, memory: Sequence[torch.Tensor]
    ) -> None:
        """`memory` has the parts of all the group's layers, with the blocks first."""
        super().__init__(device, device.settings.max_rows)
        self._group = group
        self._block_size = block_size
        self._memory = memory
        self.blocks = self._zeros(device.settings.max_rows)
        self.host_blocks = []

    def update(self, view: Batch) -> None:
        rows = view.whole
        self._take_rows(view, rows)
        self.host_blocks = [0] * len(rows.rows)
        for number, row in enumerate(rows.rows):
            if row.request is None:
                continue
            # A state lies in the block of its latest token. When it moves on, the copy that stays
            # behind is what the prefix cache keeps.
            owned = row.request.blocks[self._group]
            block = self.host_blocks[number] = int(owned[(row.stop - 1) // self._block_size])
            if row.start == 0:
                for part in self._memory:
                    part[block].zero_()
            elif (earlier := int(owned[(row.start - 1) // self._block_size])) != block:
                for part in self._memory:
                    part[block].copy_(part[earlier])
        self._device.upload(np.array(self.host_blocks, np.int32), self.blocks)
