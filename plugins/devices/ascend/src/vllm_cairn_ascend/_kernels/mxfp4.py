"""MXFP4, which no operator of A2 or A3 reads: a slice of outputs is expanded, and then multiplied.

That takes many times the memory traffic of a real kernel. But the weights stay in four bits,
the slices are bounded, and the host never waits, so the products are part of a graph.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import _objections
from vllm_cairn_ascend._kernels._quantized import FORMAT, SHARED, product_kernel
from vllm_cairn_ascend._kernels.experts import MOST_GROUPS, WIDEST, grouped_product
from vllm_cairn_ascend._kernels.weight_only import joined

_WEIGHTS_AT_ONCE = 1 << 26
_GROUP = 32
_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


@attrs.frozen
class _Packed:
    codes: Tensor  # Plain, with the rows of all matrices in turn.
    scales: Tensor
    pairs: Tensor = attrs.field(metadata=SHARED)  # By a byte of codes, its two values.
    powers: Tensor = attrs.field(metadata=SHARED)  # By a byte of scales, its value.

    def expanded(self, codes: Tensor, scales: Tensor) -> Tensor:
        values = functional.embedding(codes.int(), self.pairs).view(len(codes), -1, _GROUP)
        return values.mul_(functional.embedding(scales.int(), self.powers)).flatten(1)


def kernels() -> list[Kernel]:
    pack = partial(_pack, cache(_tables))
    return [
        Kernel("vllm_cairn_mxfp4.ops:pack_mxfp4", "ascend", pack, _takes),
        product_kernel("vllm_cairn_mxfp4.ops:mxfp4_linear", _linear, lambda *_: None),
        product_kernel("vllm_cairn_mxfp4.ops:grouped_mxfp4", _grouped, _to_grouped),
    ]


def _to_grouped(x: Tensor, weight: Any, counts: Tensor) -> str | None:
    return _objections.to_experts(len(counts))


def _takes(weight: Any) -> bool:
    fits = 1 < len(weight.codes) <= MOST_GROUPS and max(weight.rows, weight.columns) <= WIDEST
    return bool(fits or weight.codes.dim() == 2)


def _tables(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    values = [sign * each for sign in (1, -1) for each in _MAGNITUDES]
    pairs = [[low, high] for high in values for low in values]
    powers = [[2.0 ** (byte - 127)] for byte in range(256)]
    return tuple(torch.tensor(each, device="cpu").to(dtype).to(device) for each in (pairs, powers))


def _pack(tables: Any, weight: Any) -> Any:
    stored = (each.flatten(0, -2).contiguous() for each in (weight.codes, weight.scales))
    packed = _Packed(*stored, *tables(weight.dtype, weight.codes.device))
    return attrs.evolve(weight, codes=packed, scales=None, format=FORMAT)


def _slices(weight: Any, matrices: int) -> Iterator[slice]:
    step = max(1, _WEIGHTS_AT_ONCE // (matrices * weight.columns))
    return (slice(start, min(start + step, weight.rows)) for start in range(0, weight.rows, step))


def _linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    packed, inputs = weight.codes, x.reshape(-1, weight.columns).to(weight.dtype)
    parts = [
        functional.linear(inputs, packed.expanded(packed.codes[rows], packed.scales[rows]))
        for rows in _slices(weight, 1)
    ]
    return joined(parts, x, weight.rows, bias)


def _grouped(x: Tensor, weight: Any, counts: Tensor) -> Tensor:
    packed, experts = weight.codes, torch.arange(len(counts), device=x.device)
    if (reached := max(2, len(x))) < len(counts):  # Idle experts need not be expanded.
        idle_last = (experts + (counts == 0) * len(counts)).float()
        experts = idle_last.topk(reached, largest=False).indices
        counts = counts.index_select(0, experts)
    places = (experts * weight.rows)[:, None] + torch.arange(weight.rows, device=x.device)

    def product(rows: slice) -> Tensor:
        taken = places[:, rows].flatten()
        stored = (each.index_select(0, taken) for each in (packed.codes, packed.scales))
        stack = packed.expanded(*stored).view(len(experts), -1, weight.columns)
        return grouped_product(x, stack.mT, counts)

    return joined(list(map(product, _slices(weight, len(experts)))), x, weight.rows, None)
