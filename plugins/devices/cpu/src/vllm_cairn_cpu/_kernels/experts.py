"""Routing, and the experts' products."""

from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels import _panels
from vllm_cairn_cpu._native import DTYPES, Library

_SCORINGS = "softmax", "sigmoid", "sqrtsoftplus"  # In the order of Scoring in routing.cpp.


def kernels(library: Library) -> list[Kernel]:
    def route(logits: Tensor, routing: Any) -> tuple[Tensor, Tensor]:
        weights = torch.empty(len(logits), routing.top_k, dtype=torch.float32)
        given = routing.given is not None
        chosen = (
            routing.given.contiguous() if given else torch.empty_like(weights, dtype=torch.int32)
        )
        library.launch(
            "route",
            *(logits.float().contiguous(), routing.bias, weights, chosen, *logits.shape),
            *(routing.top_k, routing.groups, routing.top_groups),
            *(_SCORINGS.index(routing.scoring), given, routing.renormalize, float(routing.scale)),
        )
        return weights, chosen

    def dispatch(x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        rows = torch.empty(chosen.numel(), x.shape[1], dtype=x.dtype)
        places = torch.empty(chosen.numel(), dtype=torch.int32)
        counts = torch.empty(experts, dtype=torch.int64)
        library.launch(
            "dispatch",
            *(x.contiguous(), x.shape[1] * x.itemsize, chosen.int().contiguous()),
            *(rows, places, counts, *chosen.shape, experts),
        )
        return rows, places, counts

    def grouped_linear(x: Tensor, weight: Weight, counts: Tensor) -> Tensor:
        out = torch.empty(len(x), weight.rows, dtype=x.dtype)
        product = _panels.product(_panels.by_rows(x), weight, None, out, weight.rows)
        library.launch("grouped_linear", *product, counts, len(counts))
        return out

    def pack_mxfp4(weight: Any) -> Any:
        panels = _panels.pack_fp4(weight.codes, weight.scales, library.lanes)
        return attrs.evolve(weight, codes=panels, scales=None, format=_panels.FORMAT)

    def grouped_mxfp4(x: Tensor, weight: Any, counts: Tensor) -> Tensor:
        return grouped_linear(x, Weight(weight.codes, weight.rows, weight.columns, x.dtype), counts)

    def combine(rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        out = torch.empty(len(weights), rows.shape[1], dtype=rows.dtype)
        library.launch(
            "combine",
            *(rows.contiguous(), places, weights.contiguous()),
            None if shared is None else shared.to(rows.dtype).contiguous(),
            out,
            *(DTYPES[rows.dtype], *weights.shape, rows.shape[1]),
        )
        return out

    return [
        Kernel("route", "cpu", route, _takes_routing),
        Kernel("dispatch", "cpu", dispatch),
        Kernel("pack_experts", "cpu", lambda s: _panels.pack(s, library.lanes), _panels.can_pack),
        Kernel("grouped_linear", "cpu", grouped_linear, _panels.is_packed),
        Kernel("pack_mxfp4", "cpu", pack_mxfp4),
        Kernel("grouped_mxfp4", "cpu", grouped_mxfp4, _panels.is_packed),
        Kernel("combine", "cpu", combine, lambda rows, *_: rows.dtype in DTYPES),
    ]


def _takes_routing(logits: Tensor, routing: Any) -> bool:
    size, rest = divmod(logits.shape[1], routing.groups)
    return not rest and routing.top_k <= size * min(routing.groups, routing.top_groups)
