"""The memory of the tensors that captured code makes."""

import weakref

import numpy as np
import torch

_ALIGNMENT = 64


class Scratch:
    """Lends chunks that it never frees, so that a graph can keep raw pointers into them.

    A chunk is lent again once Python drops the last tensor over it. A replay does its work in the
    order of the capture, so it reuses memory at the same moments, and stays in cache.
    """

    def __init__(self) -> None:
        self._chunks: dict[int, torch.Tensor] = {}
        self._free: list[np.ndarray] = []

    def lend_like(self, model: torch.Tensor) -> torch.Tensor:
        """An empty tensor with the shape, strides and dtype of `model`."""
        chunk = self._take(max(1, model.untyped_storage().nbytes()))
        lease = chunk[:]
        weakref.finalize(lease, self._free.append, chunk)
        return _over(torch.frombuffer(lease, dtype=torch.uint8), model)

    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._chunks

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same elements, for a graph to keep: it does not stop a chunk being lent again."""
        return _over(self._chunks.get(tensor.untyped_storage().data_ptr(), tensor), tensor)

    def _take(self, size: int) -> np.ndarray:
        fitting = [(len(chunk), at) for at, chunk in enumerate(self._free) if len(chunk) >= size]
        if fitting:
            return self._free.pop(min(fitting)[1])
        raw = np.zeros(size + _ALIGNMENT, np.uint8)
        chunk = raw[-raw.ctypes.data % _ALIGNMENT :][:size]
        self._chunks[chunk.ctypes.data] = torch.from_numpy(chunk)
        return chunk


def _over(memory: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    alias = torch.empty(0, dtype=model.dtype).set_(
        memory.untyped_storage(), model.storage_offset(), model.shape, model.stride()
    )
    alias = alias.conj() if model.is_conj() else alias
    return torch._neg_view(alias) if model.is_neg() else alias
