"""Pages that hold either a block of attention or one recurrent state.

vLLM gives each block number to one group of layers at a time, and the groups overlay the same
memory. So block b of any layer must lie in the same bytes, although a device may want all keys
contiguous and all values too. A layer's region is therefore cut into planes, each with a slice for
every block. The first part of a state lies over the attention's first plane, and each other part
has a plane of its own.
"""

from collections.abc import Collection

import attrs
import torch

from vllm_cairn.caches import CacheShape
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.states import StatePart

_ALIGNMENT = 64


def attention_planes(device: Device, shape: CacheShape, block_size: int) -> tuple[int, ...]:
    """The bytes of a block in each plane."""
    widths = [shape.key_width, shape.value_width]
    if not device.cache_layout(shape, block_size).apart:
        widths = [sum(widths)]
    return tuple(block_size * shape.heads * width * shape.dtype.itemsize for width in widths)


@attrs.frozen
class SharedPage:
    block_size: int
    parts: tuple[StatePart, ...]
    overlaid: tuple[int, ...]
    """The attention's planes."""

    @classmethod
    def fit(
        cls,
        device: Device,
        shapes: Collection[CacheShape],
        states: Collection[tuple[StatePart, ...]],
    ) -> "SharedPage":
        """Grow the block by multiples until the state fits over the attention."""
        step = block_size = device.settings.vllm_config.cache_config.block_size
        if len(set(states)) > 1 or len({attention_planes(device, s, step) for s in shapes}) > 1:
            raise StartupError(
                "The model has recurrent layers, and its layers of one kind differ in cache size.",
                "Cairn cannot lay such caches over each other: serve another model.",
            )
        parts = next(iter(states))
        if not shapes:
            return cls(block_size, parts, (_aligned(parts[0].bytes),))
        shape = next(iter(shapes))
        while (planes := attention_planes(device, shape, block_size))[0] < parts[0].bytes:
            block_size += step
        return cls(block_size, parts, planes)

    @property
    def bytes(self) -> int:
        return sum(self.overlaid) + sum(_aligned(part.bytes) for part in self.parts[1:])

    def lay_out(self, regions: torch.Tensor) -> list[torch.Tensor]:
        """Each part as [blocks, layers, *shape], over the bytes `regions`: [layers, region]."""
        blocks = regions.shape[1] // self.bytes
        views, start = [], 0
        for number, part in enumerate(self.parts):
            stride = _aligned(part.bytes) if number else self.overlaid[0]
            plane = regions[:, start : start + blocks * stride].unflatten(1, (blocks, stride))
            views.append(plane[..., : part.bytes].view(part.dtype).unflatten(2, part.shape))
            start += blocks * (stride if number else sum(self.overlaid))
        return [view.transpose(0, 1) for view in views]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
