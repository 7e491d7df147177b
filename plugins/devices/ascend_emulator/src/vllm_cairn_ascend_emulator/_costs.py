"""What an operator costs on a card beyond its own work, and which calls a card refuses.

`_aten_table` decides by dtype. The rules here depend on shapes and strides, and have its sources.
"""

import math
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._aten_table import HOST, TABLE, Entry, row_name
from vllm_cairn_ascend_emulator._nested import tensors_in
from vllm_cairn_ascend_emulator._streams import wait_on_host

aicpu: Counter[str] = Counter()
copies: Counter[str] = Counter()
fallbacks: Counter[str] = Counter()

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addmv"}
_BY_LIST = {"index", "_index_put_impl"}
_BY_TENSOR = {"gather", "scatter", "scatter_add"}
_BY_SLICE = {"index_select", "index_copy", "index_add", "index_fill"}
# A card would do it, but with a temporary for which a full cache leaves no memory.
_LARGE_SOURCE, _SMALL_SHARE = 4 << 20, 1 / 16
_warned: set[str] = set()


@attrs.frozen
class Cost:
    name: str
    aicpu_elements: int
    copied_bytes: int

    def count(self) -> None:
        if self.aicpu_elements:
            aicpu[self.name] += self.aicpu_elements
        if self.copied_bytes:
            copies[self.name] += self.copied_bytes


def cost_of(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Tensor]
) -> Cost:
    """It raises where a card would, and waits where a card would turn to the host."""
    name = row_name(operator._schema.name).removeprefix("npu::")
    tensors = list(tensors_in([args, list(kwargs.values())]))
    is_torchs = operator.namespace == "aten"
    copied = _copied(name, args, tensors, takes_transposed=not is_torchs or name in _PRODUCTS)
    if not is_torchs or name not in TABLE:
        if name in HOST:
            fallbacks[name] += 1
            wait_on_host(f"{name}, which falls back to the host,")
        elif is_torchs and name not in ("empty", "empty_strided"):
            _report_unknown(name)
        return Cost(name, 0, copied)

    entry = TABLE.get(f"{name}.{operator._schema.overload_name}") or TABLE[name]
    dtype = str(_dtype(name, entry, args, kwargs, tensors)).removeprefix("torch.")
    if dtype not in entry.vector and dtype not in entry.aicpu:
        raise RuntimeError(f"Ascend has no {name} for {dtype}.")
    elements = _elements(name, args, tensors)
    _refuse(name, args, dtype, elements)
    slow = dtype in entry.aicpu or _has_slow_indices(name, args)
    slow = slow or any(map(_is_slow_to_fill, written))
    if name.startswith("scatter") and (slow or _is_too_long_to_scatter(args[0], args[1])):
        return Cost(name, args[0].numel(), copied + args[0].nbytes)  # It writes a whole new tensor.
    return Cost(name, elements if slow else 0, copied)


def _report_unknown(name: str) -> None:
    message = f"The emulator does not know whether or where a card runs aten::{name}."
    if os.environ.get("CAIRN_EMULATOR_STRICT") == "1":
        raise RuntimeError(f"{message} Look it up in Huawei's sources, and add it to _aten_table.")
    if name not in _warned:
        _warned.add(name)
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _dtype(
    name: str, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor]
) -> torch.dtype:
    if name == "where":
        return torch.result_type(args[1], args[2])
    if not entry.by_operands:
        out: Tensor = kwargs.get("out", tensors[0])
        return out.dtype
    if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
        return torch.result_type(args[0], args[1])
    return tensors[0].dtype


def _elements(name: str, args: Sequence[Any], tensors: list[Tensor]) -> int:
    """Those that it selects, or else those of its largest tensor."""
    if name in _BY_TENSOR:
        return int(args[2].numel())
    if name in _BY_SLICE and args[0].dim():
        return int(args[0].numel() // max(1, args[0].shape[args[1]]) * args[2].numel())
    if name in _BY_LIST and all(index.dtype is not torch.bool for index in tensors_in(args[1])):
        taken = {dim: index.shape for dim, index in enumerate(args[1]) if index is not None}
        rest = (size for dim, size in enumerate(args[0].shape) if dim not in taken)
        return math.prod([*torch.broadcast_shapes(*taken.values()), *rest])
    return max(tensor.numel() for tensor in tensors)


def _refuse(name: str, args: Sequence[Any], dtype: str, elements: int) -> None:
    if name == "__rshift__" and isinstance(args[1], Tensor):
        # op-plugin gives the result the left operand's shape, and CANN wants the broadcast's.
        if torch.broadcast_shapes(args[0].shape, args[1].shape) != args[0].shape:
            raise RuntimeError("Ascend's >> does not broadcast its left operand.")
    elif name == "add" and dtype in ("int32", "int64"):
        # From the page of aclnnAdds.
        number = args[1].item() if isinstance(args[1], Tensor) and args[1].is_cpu else args[1]
        if isinstance(number, int) and abs(number) > 2**24:
            raise RuntimeError("Ascend may round a number beyond 2**24 that is added to integers.")
    elif name in _BY_LIST or name in _BY_TENSOR or name in _BY_SLICE:
        source = args[0]
        is_large = source.nbytes >= _LARGE_SOURCE and elements < source.numel() * _SMALL_SHARE
        if is_large and not source.is_contiguous():
            raise RuntimeError(
                f"{name} would copy all {source.nbytes} bytes of a tensor that is not contiguous, "
                f"to reach {elements} of its elements. Index contiguous rows of its memory."
            )


def _copied(name: str, args: Sequence[Any], tensors: list[Tensor], takes_transposed: bool) -> int:
    """Kernels work on contiguous memory, so CANN copies any other tensor first, or afterwards."""
    if name == "copy":
        return tensors[0].nbytes
    strided = {id(tensor): tensor for tensor in tensors if not tensor.is_contiguous()}
    if name in _BY_LIST and args[1][0] is None:  # The indexed dimensions are moved to the front.
        strided[id(args[0])] = args[0]
    return sum(
        tensor.nbytes
        for tensor in strided.values()
        if not (takes_transposed and tensor.dim() > 1 and tensor.mT.is_contiguous())
    )


def _has_slow_indices(name: str, args: Sequence[Any]) -> bool:
    if name == "gather":
        return bool(args[0].nbytes > 3000 << 10 and args[2].numel() > 2000)
    if name not in _BY_LIST:
        return False
    # The vector cores take indices of one shape, for adjacent dimensions. Nothing broadcasts them.
    dims = [dim for dim, index in enumerate(args[1]) if index is not None]
    return len({args[1][dim].shape for dim in dims}) > 1 or dims[-1] - dims[0] >= len(dims)


def _is_too_long_to_scatter(target: Tensor, dim: int) -> bool:
    """The vector cores take 50 loads of 96 KiB, and keep 16-bit values in fp32 as well."""
    each = 6 if target.itemsize == 2 else target.itemsize
    return target.dim() > 0 and target.shape[dim] * each > 50 * 96 << 10


def _is_slow_to_fill(target: Tensor) -> bool:
    """Whether the AICPU has to put a result into this view (view_copy, contiguous).

    The vector cores fill a permutation, evenly spaced runs, and a few levels of long runs.
    """
    if target.is_contiguous():
        return False
    dims = [dim for dim in zip(target.stride(), target.shape, strict=True) if dim[1] > 1][::-1]
    if len(_levels(sorted(dims))) == 1:
        return False
    levels = _levels(dims)
    return dims != sorted(dims) or len(levels) > (4 if levels[0] >= 32 else 2)


def _levels(dims: Sequence[tuple[int, int]]) -> list[int]:
    """The sizes left once adjacent (stride, size) pairs are merged, from a contiguous run on."""
    sizes, reach = [1], 1
    for stride, size in dims:
        if stride == reach:
            sizes[-1] *= size
        else:
            sizes.append(size)
        reach = stride * size
    return sizes
