"""Triton's interpreter, with a card's bf16 and with every address checked.

The stock one keeps bf16 in integers, which it truncates into and multiplies as they are. It also
follows any pointer, and runs one program after another, so that it cannot show a race.
"""

import builtins
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import attrs
import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

_NOBODY, _SEVERAL = -1, -2


@attrs.define
class Observed:
    """What one launch did."""

    programs: int
    arithmetic: int = 0
    """Of its matrix products."""
    accessed_bytes: int = 0
    distinct_bytes: int = 0
    """Each element once for reading and once for writing. Counted only under scrutiny."""
    written: set[str] = attrs.Factory(set)


class _Argument:
    """The memory from a tensor's first element to its last."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        self.name, self.start = name, tensor.data_ptr()
        self.stop = self.start + (last + 1) * tensor.itemsize * bool(tensor.numel())


class _Traffic:
    """Which program has read and written each address."""

    def __init__(self) -> None:
        self._accesses: list[tuple[np.ndarray, int, int, bool]] = []

    def note(self, addresses: np.ndarray, size: int, program: int, writes: bool) -> None:
        self._accesses.append((addresses, size, program, writes))

    def distinct_bytes(self) -> int:
        kinds = {(size, writes) for _, size, _, writes in self._accesses}
        return sum(
            size * len(np.unique(np.concatenate([a[0] for a in self._of(writes) if a[1] == size])))
            for size, writes in kinds
        )

    def race(self) -> int | None:
        """An address that one program writes and another uses."""
        if not self._of(True):
            return None
        written = np.unique(np.concatenate([each[0] for each in self._of(True)]))
        users = np.full(len(written), _NOBODY)
        for addresses, _, program, _ in self._accesses:
            places = np.searchsorted(written, addresses).clip(max=len(written) - 1)
            places = places[written[places] == addresses]
            users[places] = np.where(np.isin(users[places], (_NOBODY, program)), program, _SEVERAL)
        return next(iter(written[users == _SEVERAL]), None)

    def _of(self, writes: bool) -> list[tuple[np.ndarray, int, int, bool]]:
        return [each for each in self._accesses if each[3] == writes]


def _wide(value: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(data: np.ndarray) -> Any:
    rounded = torch.from_numpy(np.array(data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


class _Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    arguments: Sequence[_Argument]
    observed: Observed
    traffic: _Traffic | None
    program: int

    def get_bf16(self, value: float) -> Any:
        return _narrow(np.array([value]))

    def cast_impl(self, source: Any, kind: Any) -> Any:
        if kind.scalar == tl.bfloat16:
            return _narrow(_wide(source).data)
        return super().cast_impl(_wide(source), kind)

    def binary_op(self, left: Any, right: Any, function: Callable[..., Any]) -> Any:
        result = super().binary_op(_wide(left), _wide(right), function)
        is_bf16 = left.dtype.scalar == tl.bfloat16 and result.data.dtype != np.bool_
        return _narrow(result.data) if is_bf16 else result

    def unary_op(self, value: Any, function: Callable[..., Any]) -> Any:
        result = super().unary_op(_wide(value), function)
        return _narrow(result.data) if value.dtype.scalar == tl.bfloat16 else result

    def create_dot(self, left: Any, right: Any, sums: Any, *precision: object) -> Any:
        self.observed.arithmetic += 2 * left.data.size * right.data.shape[-1]
        factors = (_wide(x).data.astype(sums.data.dtype) for x in (left, right))
        return TensorHandle(np.matmul(*factors) + sums.data, sums.dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: object) -> Any:
        self._access(pointers, mask, writes=False)
        if other is None and (kind := pointers.get_element_ty()).is_floating():
            unset = TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
            other = self.cast_impl(unset, kind)
        return super().create_masked_load(pointers, mask, other, *hints)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *hints: object) -> Any:
        self._access(pointers, mask, writes=True)
        return super().create_masked_store(pointers, values, mask, *hints)

    def _access(self, pointers: Any, mask: Any, writes: bool) -> None:
        addresses = pointers.data[mask.data.astype(bool, copy=False)]
        if not addresses.size:
            return
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        low, high = int(addresses.min()), int(addresses.max()) + size
        within = [each.name for each in self.arguments if each.start <= low and high <= each.stop]
        if not within:
            near = min(self.arguments, key=lambda a: min(abs(a.start - low), abs(a.stop - high)))
            raise ValueError(
                f"it {'writes' if writes else 'reads'} bytes {low - near.start} to "
                f"{high - near.start} of {near.name}, which has {near.stop - near.start}"
            )
        self.observed.accessed_bytes += addresses.size * size
        if writes:
            self.observed.written.update(within)
        if self.traffic:
            self.traffic.note(addresses, size, self.program, writes)


def _loop(*bounds: Any, **hints: object) -> Iterator[Any]:
    """As when it is compiled, the counter is a tensor, which overflows like one."""
    is_long = any(getattr(each, "dtype", None) == tl.int64 for each in bounds)
    number, kind = (np.int64, tl.int64) if is_long else (np.int32, tl.int32)
    for value in builtins.range(*bounds):
        yield tl.tensor(TensorHandle(np.array([value], number), kind), kind)


@functools.cache
def _interpreted(function: Any) -> Any:
    plain = interpreter.FunctionRewriter(function).rewrite_ast()
    names = plain.__globals__ | {"range": _loop}
    return FunctionType(plain.__code__, names, argdefs=plain.__defaults__)


def _remember_types() -> None:
    """Triton works a type and a shape out anew for every value, which takes most of the time."""
    new_block, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks: dict[object, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def block(self: Any, element_ty: Any, shape: Sequence[int]) -> None:
        if (key := (element_ty.name, *map(operator.index, shape))) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = tensors[type.name] | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (
        np.dtype(np.uint64) if kind.scalar.is_ptr() else numpy_type(kind.scalar)
    )


@functools.cache
def _builder() -> _Builder:
    """The language is patched once and for good, as nothing is compiled in this process."""
    builder: _Builder = interpreter.interpreter_builder
    builder.__class__ = _Builder
    # Those of Triton-Ascend's NPUOptions. Checking for overflow would triple the time.
    precisions = {"allowed_dot_input_precisions": ("ieee", "hf32"), "sanitize_overflow": False}
    builder.options = interpreter.InterpreterOptions(
        default_dot_input_precision="ieee", **precisions
    )
    interpreter._patch_lang(FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core}))
    _remember_types()
    tl.range = _loop
    JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)
    return builder


def interpret(
    kernel: Any, grid: Sequence[int], arguments: Mapping[str, Any], scrutiny: bool
) -> Observed:
    """Run a `kernel` on host tensors. Under `scrutiny`, a race between its programs is an error."""
    builder, function = _builder(), _interpreted(kernel.fn)
    grid = (*grid, 1, 1)[:3]
    builder.set_grid_dim(*grid)
    builder.arguments = [_Argument(k, v) for k, v in arguments.items() if isinstance(v, Tensor)]
    builder.observed = observed = Observed(int(np.prod(grid)))
    builder.traffic = traffic = _Traffic() if scrutiny else None
    values = {each.name: _value(arguments[each.name], each.is_constexpr) for each in kernel.params}
    with np.errstate(all="ignore"):
        for builder.program, place in enumerate(np.ndindex(*grid)):
            builder.set_grid_idx(*place)
            function(**values)
    if traffic:
        observed.distinct_bytes = traffic.distinct_bytes()
        if (address := traffic.race()) is not None:
            name = next(a.name for a in builder.arguments if a.start <= address < a.stop)
            raise ValueError(f"one program writes a part of {name} that another uses")
    return observed


def _value(argument: Any, is_constant: bool) -> Any:
    if is_constant:
        return argument
    if isinstance(argument, float):
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
    return interpreter._implicit_cvt(argument)
