"""What crosses between pipeline stages, packed into one tensor so that a graph can return it."""

from typing import Any

import torch
from vllm.sequence import IntermediateTensors

from vllm_cairn.device import Device


class StageInputs:
    """The buffer from which a stage reads its inputs. Each stage's may have another width."""

    def __init__(self, module: Any, device: Device, tap_width: int) -> None:
        dtype, where = device.settings.dtype, device.torch_device
        parts = sorted(module.make_empty_intermediate_tensors(1, dtype, where).items())
        self._shapes = {name: part.shape[1:] for name, part in parts}
        self._widths = [*(part.numel() for _, part in parts), tap_width]
        shape = device.settings.max_tokens, sum(self._widths)
        self.buffer = torch.zeros(shape, dtype=dtype, device=where)

    def unpacked(self, tokens: int) -> tuple[IntermediateTensors, list[torch.Tensor]]:
        """The model's inputs, and the earlier stages' taps if there are any."""
        *columns, taps = self.buffer[:tokens].split(self._widths, 1)
        pieces = zip(self._shapes.items(), columns, strict=True)
        inputs = {name: piece.contiguous().view(tokens, *shape) for (name, shape), piece in pieces}
        return IntermediateTensors(inputs), [taps] if taps.shape[1] else []


def columns_of(outputs: IntermediateTensors) -> list[torch.Tensor]:
    return [part.flatten(1) for _, part in sorted(outputs.items())]
