"""The room that a model has for adapters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import torch
from torch import Tensor, nn

from vllm_cairn.device import Device

if TYPE_CHECKING:
    from vllm_cairn_lora._experts import AdaptedExperts

AGAIN = "+"
"""Follows a matrix's name for its second use in a layer, as where the keys are the values too."""


@attrs.frozen(eq=False)
class LoraSlice:
    """Where a run of a layer's outputs takes an adapter: one `down` and `up` for each slot.

    They are [slots, rank, inputs or outputs]. Experts have one more dimension after the slots.
    """

    down: Tensor
    up: Tensor
    columns: slice
    """Among the layer's outputs on this rank."""

    inputs: slice
    outputs: slice
    """This rank's share of the `shape`."""

    shape: tuple[int, int]
    """Of the unsplit matrix: outputs, inputs."""


@attrs.define(eq=False)
class LoraSlices:
    slots: Tensor
    """That of each token of the step, or -1."""

    by_module: dict[str, Sequence[LoraSlice]] = attrs.Factory(dict)
    """By the names in a checkpoint, where several may make up one of vLLM's layers."""

    experts: dict[str, AdaptedExperts] = attrs.Factory(dict)
    """By the name of their numbered layer. Below that, vLLM's names and PEFT's may differ."""

    head: str | None = None
    """The head's name in `by_module`, if it is there."""

    head_slots: Tensor | None = None
    """That of each row of the logits that are being computed, if any has an adapter for them."""

    @staticmethod
    def of(model: nn.Module) -> LoraSlices:
        found: LoraSlices = vars(model)["cairn_lora_slices"]
        return found


def room(device: Device, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.zeros(shape, dtype=dtype or device.settings.dtype, device=device.torch_device)
