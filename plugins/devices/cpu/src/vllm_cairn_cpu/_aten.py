"""The aten calls that a graph repeats in a kernel, with torch's own result, and not by a callback.

Residual sums and a drafter's taps consist of these.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_cairn_cpu._native import DTYPES, Field
from vllm_cairn_cpu._signature import Signature

KERNEL = "add_rows"

_aten = torch.ops.aten
_ROWS = "T[rows width]/width"
_ADD = Signature(x=_ROWS, y="T?[rows width]/width", out=_ROWS)


def launches(
    operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any
) -> list[tuple[Field, ...]]:
    """The fields of each call of `KERNEL` that makes `out`, a new tensor. There may be none."""
    parts: list[tuple[Tensor, Tensor | None, Tensor]] = []
    if operation is _aten.clone.default:
        parts = [(args[0], None, out)]
    elif operation is _aten.add.Tensor and not kwargs and isinstance(args[1], Tensor):
        parts = [(args[0], args[1], out)]
    elif operation is _aten.cat.default and all(each.dim() == 2 for each in args[0]):
        along = args[1] if len(args) > 1 else 0
        pieces = out.split([each.shape[along] for each in args[0]], along)
        parts = [(x, None, piece) for x, piece in zip(args[0], pieces, strict=True)]
    is_negated = any(x is not None and x.is_neg() for part in parts for x in part)  # Lazily.
    if is_negated or not all(_ADD.fits(*part) for part in parts):
        return []
    return [(*_rows(x), *_rows(y), *_rows(into), DTYPES[x.dtype], *x.shape) for x, y, into in parts]


def _rows(x: Tensor | None) -> tuple[Field, Field]:
    return x, 0 if x is None else x.stride(0)
