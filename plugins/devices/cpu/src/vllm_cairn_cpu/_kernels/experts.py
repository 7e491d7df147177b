"""Routing, and the experts' products."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels import _panels
from vllm_cairn_cpu._native import DTYPES, Library
from vllm_cairn_cpu._signature import Signature

_SCORINGS = "softmax", "sigmoid", "sqrtsoftplus"  # In the order of Scoring in routing.cpp.

_ROUTE = Signature(
    logits="any[tokens* experts]/",
    bias="f32?[experts]",
    given="i32?[tokens* top_k]/",
    top_k="top_k",
    groups="groups",
    top_groups="top_groups",
    where=lambda n: (
        n.experts % n.groups == 0 and n.top_k <= n.experts // n.groups * min(n.groups, n.top_groups)
    ),
)
_DISPATCH = Signature(x="any[tokens* width]/", chosen="any[tokens* top_k]/", experts="experts")
_COMBINE = Signature(
    rows="T[rows* width]/",
    places="i32[choices*]",
    weights="f32[tokens* top_k]/",
    shared="any?[tokens* width]/",
    where=lambda n: n.choices == n.tokens * n.top_k and (n.rows or not n.tokens),
)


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

    grouped_linear = partial(_panels.grouped_linear, library)

    def combine(rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        out = torch.empty(len(weights), rows.shape[1], dtype=rows.dtype)
        library.launch(
            "combine",
            *(rows.contiguous(), places, weights.contiguous()),
            None if shared is None else shared.to(rows.dtype).contiguous(),
            out,
            *(DTYPES[rows.dtype], *weights.shape, *rows.shape),
        )
        return out

    return [
        Kernel("vllm_cairn_moe.ops:route", "cpu", route, _takes_routing),
        Kernel("vllm_cairn_moe.ops:dispatch", "cpu", dispatch, _DISPATCH.fits),
        Kernel(
            "vllm_cairn_moe.ops:pack_experts",
            "cpu",
            lambda s: _panels.pack(s, library.lanes),
            _panels.can_pack_stack,
        ),
        Kernel("vllm_cairn_moe.ops:grouped_linear", "cpu", grouped_linear, _panels.is_packed),
        Kernel("vllm_cairn_moe.ops:combine", "cpu", combine, _COMBINE.fits),
    ]


def _takes_routing(logits: Tensor, routing: Any) -> bool:
    sizes = routing.top_k, routing.groups, routing.top_groups
    return routing.scoring in _SCORINGS and _ROUTE.fits(logits, routing.bias, routing.given, *sizes)
