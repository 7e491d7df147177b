"""Adapters for routed experts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.device import Device
from vllm_cairn_lora import ops
from vllm_cairn_lora._slices import LoraSlice, room

MOST_SLOTS = 256
"""A slot's number must be exact in bf16."""

# Columns that a token gets for its slot, so that an aligned row stays so.
_LABEL = 32


class AdaptedExperts:
    """The `adapter` of an expert layer. A token bears its slot to whichever ranks it is sent."""

    def __init__(self, layer: Any, slots: Tensor, device: Device) -> None:
        self._placement, self._slots = layer.placement, slots
        self._interleaved: bool = layer.interleaved
        self.held: range = layer.placement.held
        self.count: int = layer.placement.count
        lora: Any = device.settings.vllm_config.lora_config
        self._most, rank = lora.max_loras, lora.max_expert_lora_rank or lora.max_lora_rank

        def pair(*widths: int) -> tuple[Tensor, Tensor]:
            """An expert's slots lie together, so that one product takes them all."""
            down, up = (room(device, len(self.held), self._most, rank, n) for n in widths)
            return down.transpose(0, 1), up.transpose(0, 1)

        ranks, width, inner = layer.placement.slicing, layer.width, layer.inner_width
        share, whole = inner // ranks.size, slice(None)
        own = slice(ranks.rank * share, (ranks.rank + 1) * share)

        *self._first, self._last = filter(None, layer.names)
        self.slices: dict[str, LoraSlice] = {}
        for n, name in enumerate(self._first):
            columns = slice(n * share, (n + 1) * share)
            self.slices[name] = LoraSlice(*pair(width, share), columns, whole, own, (inner, width))
        self.slices[self._last] = LoraSlice(*pair(share, width), whole, own, whole, (width, inner))

    def unstacked(
        self, is_inner: bool, down: Tensor, up: Tensor
    ) -> tuple[str, Iterator[tuple[str, int, Tensor, Tensor]]]:
        """From PEFT's pair for a stack of all experts: its name, and each projection's own pairs.

        PEFT does not say which stack it is, but with two the first one's wrapper `is_inner`.
        """
        if down.dim() != 2 or up.dim() != 2 or len(down) % self.count or len(down) != up.shape[1]:
            raise ValueError(f"its matrices for experts are not for {self.count} of them")
        is_last = not is_inner and (len(up), down.shape[1]) == self.slices[self._last].shape
        names, ups = [self._last] if is_last else self._first, up.unflatten(1, (-1, self.count))
        step = len(names)
        parts = [ups[n::step] for n in range(step)] if self._interleaved else ups.tensor_split(step)
        pairs = (
            (name, expert, own, part[:, :, expert])
            for name, part in zip(names, parts, strict=True)
            for expert, own in enumerate(down.tensor_split(self.count))
        )
        return "down_proj" if is_last else "gate_up_proj" if step > 1 else "up_proj", pairs

    def answer(self, choices: Sequence[Tensor], run: Any, shared: Callable[[], Tensor]) -> Tensor:
        x, *others = choices
        slots = self._slots[self._placement.shards.rank * len(x) :][: len(x)]
        # From 1 on, since an exchange pads with zeros.
        labelled = torch.cat([x, (slots + 1).to(x.dtype)[:, None].expand(-1, _LABEL)], dim=1)
        total: Tensor = self._placement.answer((labelled, *others), partial(self._run, run), None)
        total = total[:, :-_LABEL]
        return total + shared() if shared is not None else total.contiguous()

    def _run(self, run: Any, rows: Tensor, counts: Tensor) -> Tensor:
        slots = rows[:, -1].float() - 1
        numbers = torch.arange(len(rows), dtype=torch.float32, device=rows.device)
        experts = (numbers[:, None] >= counts.float().cumsum(0)[:-1]).sum(1)
        places = (experts.float() * self._most + slots).masked_fill(slots < 0, -1).int()

        def add(names: Sequence[str], x: Tensor, out: Tensor) -> None:
            for piece in (self.slices[name] for name in names):
                down, up = piece.down.transpose(0, 1), piece.up.transpose(0, 1)
                ops.add_low_rank_by_expert(x, down, up, places, counts, out[:, piece.columns])

        amendments = partial(add, self._first), partial(add, [self._last])
        answers = run(rows[:, :-_LABEL].contiguous(), counts, amendments)
        return functional.pad(answers, (0, _LABEL))  # They go back the way that they came.
