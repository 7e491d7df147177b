"""Copies between host and card that make the host wait as little as possible."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch_npu


class Transfers:
    """Stages through pinned memory, which torch_npu caches and reuses only once a copy is done."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch_npu.npu.Stream()

    def upload(self, values: np.ndarray, into: torch.Tensor | None) -> torch.Tensor:
        source = torch.from_numpy(values)
        staged = source.to(source.dtype if into is None else into.dtype).contiguous().pin_memory()
        if into is None:
            return staged.to(self._device, non_blocking=True)
        target = into[tuple(map(slice, values.shape))]
        if target.is_contiguous():
            target.copy_(staged, non_blocking=True)
        else:  # Only a plain copy is sure not to block, so strides are left to the card.
            target.copy_(staged.to(self._device, non_blocking=True))
        return into

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[np.ndarray]]:
        """On a stream of its own, so that the next step's work need not queue behind it."""
        sources = [tensor.contiguous() for tensor in tensors]
        staged = [torch.empty(source.shape, dtype=source.dtype).pin_memory() for source in sources]
        arrival = torch_npu.npu.Event()
        self._stream.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(self._stream):
            for target, source in zip(staged, sources, strict=True):
                target.copy_(source, non_blocking=True)
        arrival.record(self._stream)

        @functools.cache
        def wait() -> list[np.ndarray]:
            if not arrival.query():
                arrival.synchronize()
            sources.clear()  # Only now may their memory be given to the main stream again.
            return [target.numpy() for target in staged]

        return wait
