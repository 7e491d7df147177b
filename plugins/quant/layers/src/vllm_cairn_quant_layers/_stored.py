"""Passing a quantized matrix through a model class's own mapping of names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_cairn import StartupError
from vllm_cairn_quant_layers.matrices import Matrix, Share, SplitError
from vllm_cairn_quant_layers.schemes import INCOMPLETE

_FEWER_RANKS = (
    "Lower --tensor-parallel-size, or serve a checkpoint with smaller groups. "
    "For experts, --enable-expert-parallel keeps each one whole."
)

_ABOUT_SHAPE = {
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "shape")),
    *(Tensor.__len__, Tensor.dim, Tensor.is_floating_point, Tensor.numel, Tensor.size),
}


class StoredMatrix(Tensor):
    """Looks like the float matrix, and becomes it in any use but by a quantized layer.

    Nothing is decoded before that, so a rank spends no time on other ranks' experts.
    """

    origin: str
    _tensors: Mapping[str, Tensor]
    _decode: Callable[[Mapping[str, Tensor]], Matrix]

    @classmethod
    def of(
        cls,
        tensors: Mapping[str, Tensor],
        decode: Callable[[Mapping[str, Tensor]], Matrix],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        where: str,
    ) -> StoredMatrix:
        """`where` names the layer and its file."""
        made = torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape).as_subclass(cls)
        made._tensors, made._decode, made.origin = tensors, decode, where
        return made

    @cached_property
    def matrix(self) -> Matrix:
        # Core refuses a tensor that nothing has touched, and a format may do without some.
        with refusing(self.origin):
            return self._decode({end: each.detach() for end, each in self._tensors.items()})

    def __getitem__(self, index: Any) -> Any:
        """One matrix of a stack, and some rows of a matrix, stay as they are stored."""
        if self.dim() == 3 and isinstance(index, int):
            own = {end: each[index] for end, each in self._tensors.items()}
            return self.of(own, self._decode, tuple(self.shape[1:]), self.dtype, self.origin)
        if self.dim() == 2 and isinstance(index, slice):
            rows = range(len(self))[index]
            shape = len(rows), self.shape[1]
            return self.of({}, lambda _: _Rows(self.matrix, rows), shape, self.dtype, self.origin)
        return self.floats()[index]

    def floats(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if out.dim() == 3:
            for number, place in enumerate(out):
                place.copy_(self[number].floats())
            return out
        with refusing(self.origin):
            for rows in self.matrix.slabs(slice(0, len(out))):
                out[rows] = self.matrix.floats(rows)
        return out

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ABOUT_SHAPE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is Tensor.detach:  # So does vLLM send one matrix to two places.
            (own,) = args
            return cls.of(own._tensors, own._decode, tuple(own.shape), own.dtype, own.origin)
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Rows(Matrix):
    def __init__(self, whole: Matrix, rows: range) -> None:
        self._whole, self._rows = whole, rows
        self.rows, self.columns = len(rows), whole.columns

    def floats(self, rows: slice) -> Tensor:
        return self._whole.floats(self._of_whole(rows))

    def share(self, columns: slice) -> Share:
        share = self._whole.share(columns)
        return attrs.evolve(share, convert=lambda rows: share.convert(self._of_whole(rows)))

    def _of_whole(self, rows: slice) -> slice:
        own = self._rows[rows]
        return slice(own.start, own[-1] + 1, own.step)


def matrix_of(tensor: Tensor, quantizer: Callable[[Tensor], Matrix] | None) -> Matrix | None:
    """What a quantized layer makes of a tensor that arrives. None means floats."""
    if isinstance(tensor, StoredMatrix):
        return tensor.matrix
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        raise ValueError("it is quantized in a way that the checkpoint does not declare")
    if tensor.dim() != 2:
        raise ValueError("it is no matrix")
    return quantizer(tensor) if quantizer else None


def where_of(tensor: Tensor) -> str | None:
    return tensor.origin if isinstance(tensor, StoredMatrix) else None


@contextmanager
def refusing(where: str | None) -> Iterator[None]:
    """Name a matrix in the refusal of a `ValueError`. Core does that for a plain tensor."""
    try:
        yield
    except ValueError as error:
        if where is None:
            raise
        remedy = _FEWER_RANKS if isinstance(error, SplitError) else INCOMPLETE
        raise StartupError(f"{where} cannot load: {error}.", remedy) from None
