"""Routing, and the experts' grouped products. None of these waits for the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cairn import deferred
from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_ascend._kernels import _objections
from vllm_cairn_ascend._kernels._nz import suits_nz, to_nz
from vllm_cairn_ascend._side_streams import SideStream

_MOST_SCORES = 2048
MOST_GROUPS = 1024
WIDEST = 65535
_COUNTS = 1  # The operators' code for rows per expert, as against running totals.


def kernels(nz: bool, overlap: bool) -> list[Kernel]:
    made = [
        Kernel("vllm_cairn_moe.ops:route", "ascend", _route, _takes_routing),
        Kernel("vllm_cairn_moe.ops:dispatch", "ascend", _dispatch),
        Kernel("vllm_cairn_moe.ops:pack_experts", "ascend", partial(_pack, nz), _takes_experts),
        Kernel(
            "vllm_cairn_moe.ops:grouped_linear", "ascend", _multiply, _takes_product, _to_product
        ),
        Kernel("vllm_cairn_moe.ops:combine", "ascend", _combine),
        Kernel("vllm_cairn_moe.ops:clipped_gate", "ascend", _clip, lambda x, *_: x.dim() > 1),
        Kernel(
            "vllm_cairn_deepseek_v4.ops:limited_gate_of_experts",
            "ascend",
            lambda x, limit, counts: _clip(x, limit, 1.0, 0.0, group_index=counts),
        ),
    ]
    if overlap:
        made.append(
            Kernel(
                "vllm_cairn_moe.ops:start_shared", "ascend", partial(_start_shared, SideStream())
            )
        )
    return made


def _groups(routing: Any) -> tuple[int, int]:
    """How many there are, and how many are kept."""
    limited = routing.top_groups < routing.groups
    return (routing.groups, routing.top_groups) if limited else (1, 1)


def _route(logits: Tensor, routing: Any) -> tuple[Tensor, Tensor]:
    sigmoid, (groups, top_groups) = routing.scoring == "sigmoid", _groups(routing)
    # The operator renormalizes sigmoid weights always, and softmax weights never.
    complete = sigmoid and routing.renormalize
    weights, chosen, _ = torch_npu.npu_moe_gating_top_k(
        logits.float(),
        routing.top_k,
        bias=routing.bias,
        k_group=top_groups,
        group_count=groups,
        group_select_mode=int(routing.bias is not None),
        norm_type=int(sigmoid),
        routed_scaling_factor=routing.scale if complete else 1.0,
    )
    if complete:
        return weights, chosen
    if sigmoid:
        weights = logits.gather(1, chosen.long()).float().sigmoid()
    elif routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * routing.scale, chosen


def _takes_routing(logits: Tensor, routing: Any) -> bool:
    if routing.scoring not in ("softmax", "sigmoid") or routing.given is not None:
        return False
    groups, top_groups = _groups(routing)
    each = logits.shape[1] // groups
    aligned = each + -each % 32
    return each > 2 and aligned * groups <= _MOST_SCORES and routing.top_k <= each * top_groups


def _dispatch(x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        chosen,
        active_num=chosen.numel(),
        expert_num=experts,
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        active_expert_range=[0, experts],
    )
    return rows, places, counts


def _pack(nz: bool, stack: Tensor) -> Weight:
    """The operator wants [experts, inputs, outputs]."""
    tiled = nz and suits_nz(stack.mT)
    data = to_nz(stack.mT) if tiled else stack.mT.contiguous()
    return Weight(data, stack.shape[1], stack.shape[2], stack.dtype, "nz" if tiled else "by_input")


def _takes_experts(stack: Tensor) -> bool:
    return 1 < len(stack) <= MOST_GROUPS and max(stack.shape[1:]) <= WIDEST


def _takes_product(x: Tensor, weight: Weight, counts: Tensor) -> bool:
    return weight.format != "plain" or _to_product(x, weight, counts) is not None


def _to_product(x: Tensor, weight: Weight, counts: Tensor) -> str | None:
    return _objections.to_experts(len(counts))


def _multiply(x: Tensor, weight: Weight, counts: Tensor) -> Tensor:
    return grouped_product(x, weight.data, counts)


def grouped_product(x: Tensor, matrices: Tensor, counts: Tensor, **scaling: Any) -> Tensor:
    # One input, split by rows among the matrices of one stack, and one output.
    by_rows = {"split_item": 2, "group_type": 0, "group_list_type": _COUNTS}
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [x], [matrices], group_list=counts, **by_rows, **scaling
    )
    return products[0]


def expert_of_rows(counts: Tensor, rows: int) -> Tensor:
    """The expert of each of a grouped product's rows. Any that are left over get the last."""
    ends = counts[:-1].int().cumsum(0, dtype=torch.int32)
    return (torch.arange(rows, dtype=torch.int32, device=counts.device)[:, None] >= ends).sum(1)


def _clip(x: Tensor, limit: float, alpha: float, beta: float, **rows: Tensor) -> Tensor:
    gated: Tensor = torch_npu.npu_clipped_swiglu(
        x.contiguous(), alpha=alpha, limit=limit, bias=beta, interleaved=False, **rows
    )
    return gated


def _combine(rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    total: Tensor = torch_npu.npu_moe_token_unpermute(rows, places, weights.to(rows.dtype))
    return total if shared is None else total + shared


def _start_shared(stream: SideStream, work: Callable[[], torch.Tensor]) -> Callable[[], Tensor]:
    deferred.settle_all()  # Or the side stream could compute what the main one reads too.
    with stream.fork():
        result = work()

    def finish() -> Tensor:
        stream.join()
        return result

    return finish
