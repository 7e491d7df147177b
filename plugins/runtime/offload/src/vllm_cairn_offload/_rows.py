"""A block's bytes in all layers of a group, as one row."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.planes import Plane
from vllm_cairn.services import Worker


class Rows:
    """A row's order depends on the layers and their layout, and not on the number of blocks."""

    def __init__(self, worker: Worker, planes: Sequence[Plane]) -> None:
        self._device, memory = worker.device, worker.cache_memory()
        alike: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for data in (plane.data for plane in planes):
            starts = [data.data_ptr() - each.data_ptr() for each in memory]
            home = next(n for n, start in enumerate(starts) if 0 <= start < len(memory[n]))
            count, stride = (
                len(data) // worker.cache_plan.num_blocks,
                data.stride(0) * data.itemsize,
            )
            form = home, data.nbytes // len(data), count * stride
            alike[form] += (starts[home] + number * stride for number in range(count))
        self._parts = [_Part(memory[home], at, *form) for (home, *form), at in alike.items()]
        self.size = sum(part.size for part in self._parts)

    def read(self, blocks: Sequence[int]) -> Callable[[], np.ndarray]:
        """Start copying. Any thread may call the result, which waits for uint8 [blocks, size]."""
        upload, count = self._device.upload, len(blocks)
        taken = (part.cells.index_select(0, upload(part.find(blocks))) for part in self._parts)
        wait = self._device.download(*taken)
        return lambda: np.hstack([each.reshape(count, -1).view(np.uint8) for each in wait()])

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Prepare for `write`, in any thread."""
        edges = np.cumsum([part.size for part in self._parts[:-1]], dtype=int)
        return [np.ascontiguousarray(each) for each in np.split(rows, edges, axis=1)]

    def write(self, blocks: Sequence[int], shares: Sequence[np.ndarray]) -> None:
        upload = self._device.upload
        for part, share in zip(self._parts, shares, strict=True):
            values = share.view(part.word).reshape(-1, part.cells.shape[1])
            part.cells[upload(part.find(blocks))] = upload(values)


class _Part:
    """Spans of one size in one allocation, which a single operation reaches in any layer."""

    def __init__(self, memory: Tensor, starts: Sequence[int], span: int, stride: int) -> None:
        """`starts` are block 0's. The next block's spans lie `stride` bytes further on."""
        offsets = np.array(starts)
        cell = int(np.gcd.reduce([span, stride, *(offsets - starts[0])]))
        memory = memory[starts[0] % cell :]
        # Whole numbers keep every bit, and a card's vector cores take these two types.
        is_wide = not (cell % 4 or memory.data_ptr() % 4)
        self.word, dtype = ("int32", torch.int32) if is_wide else ("int8", torch.int8)
        self.cells = memory[: len(memory) // cell * cell].view(dtype).view(len(memory) // cell, -1)
        self.size = span * len(starts)
        self._first = (offsets[:, None] // cell + np.arange(span // cell)).ravel()
        self._stride = stride // cell

    def find(self, blocks: Sequence[int]) -> np.ndarray:
        numbers: np.ndarray = np.array(blocks)[:, None] * self._stride + self._first
        return numbers.ravel()
