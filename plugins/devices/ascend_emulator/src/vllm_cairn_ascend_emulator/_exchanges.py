"""The operators that exchange between cards, from Huawei's documentation for Atlas A2."""

import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._collectives import communicators
from vllm_cairn_ascend_emulator._operators import HALVES, operator, require


def _sum(name: str, x: Tensor) -> Tensor:
    communicators[name].allreduce([total := x.double().contiguous().clone()]).wait()
    return total


def _stack(name: str, x: Tensor) -> Tensor:
    group = communicators[name]
    room = x.new_zeros(group.size(), *x.shape)
    room[group.rank()] = x
    return _sum(name, room).to(x.dtype)


def _product(x1: Tensor, x2: Tensor, hcom: str, world_size: int) -> Tensor:
    require(world_size == communicators[hcom].size() in (2, 4, 8), "it takes 2, 4 or 8 cards")
    require(x1.dtype is x2.dtype in HALVES, "both must be fp16, or both bf16")
    require(x1.dim() == x2.dim() == 2 and x1.is_contiguous(), "x1 must be a contiguous matrix")
    require(256 <= x1.shape[1] == x2.shape[0] < 65535, "K must be from 256 to 65534")
    return (x1.float() @ x2.float()).to(x1.dtype)


@operator("npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom) -> Tensor")
def mm_all_reduce(x1: Tensor, x2: Tensor, hcom: str) -> Tensor:
    return _sum(hcom, _product(x1, x2, hcom, communicators[hcom].size())).to(x1.dtype)


@operator("npu_mm_reduce_scatter_base(Tensor input, Tensor x2, str hcom, int world_size) -> Tensor")
def mm_reduce_scatter(x1: Tensor, x2: Tensor, hcom: str, world_size: int) -> Tensor:
    require(len(x1) % world_size == 0, "M must be a multiple of world_size")
    total = _sum(hcom, _product(x1, x2, hcom, world_size))
    return total.chunk(world_size)[int(communicators[hcom].rank())].to(x1.dtype)


@operator(
    "npu_all_gather_base_mm(Tensor input, Tensor x2, str hcom, int world_size, *,"
    " bool gather_output=True) -> (Tensor, Tensor)"
)
def all_gather_mm(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, gather_output: bool = True
) -> tuple[Tensor, Tensor]:
    require(x1.is_contiguous(), "x1 must be a contiguous matrix")
    rows = _stack(hcom, x1).flatten(0, 1)
    return _product(rows, x2, hcom, world_size), rows if gather_output else x1.new_empty(0)


def _most_tokens(ids: Tensor, name: str, size: int, rank: int, experts: int, room: int) -> int:
    group = communicators[name]
    require((size, rank) == (group.size(), group.rank()), "this is not the group's size and rank")
    require(2 <= size <= 8 or size in (16, 32, 64, 128, 256), "the number of cards is not allowed")
    require(experts <= 1024 and experts % size == 0, "the cards must have equally many experts")
    require(ids.dtype is torch.int32 and ids.dim() == 2, "expert_ids must be int32 [tokens, k]")
    require(ids.shape[1] <= 16 and len(ids), "there must be tokens, with at most 16 experts each")
    require(((ids >= 0) & (ids < experts)).all(), "an expert is out of range")
    require(ids.sort().values.diff().all(), "a token's experts must differ")
    most, rest = divmod(room or len(ids) * size, size)
    require(not rest and len(ids) <= most <= 256, "global_bs must be the most tokens times cards")
    agreed = _stack(name, torch.tensor([most], device="cpu")).eq(most).all()
    require(agreed, "the cards differ in global_bs")
    return most


_WORLD = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *, int global_bs=0"


@operator(
    f"npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, {_WORLD})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def dispatch(
    x: Tensor, ids: Tensor, name: str, size: int, rank: int, experts: int, global_bs: int = 0
) -> tuple[Tensor, ...]:
    most = _most_tokens(ids, name, size, rank, experts, global_bs)
    (tokens, width), k, held = x.shape, ids.shape[1], experts // size
    require(x.dtype in HALVES and tokens == len(ids), "x must be fp16 or bf16, with a row each")
    require(width <= 7168 and width % 32 == 0, "H must be a multiple of 32, up to 7168")
    fill = 0, 0, 0, most - tokens
    all_x = _stack(name, torch.nn.functional.pad(x, fill)).flatten(0, 1)
    all_ids = _stack(name, torch.nn.functional.pad(ids, fill, value=-1)) - rank * held
    is_for = all_ids.flatten() == torch.arange(held, device="cpu")[:, None]
    choices = is_for.nonzero()[:, 1]

    room = most * size * min(held, k)
    rows = x.new_full((room, width), torch.nan)
    rows[: len(choices)] = all_x[choices // k]
    way_back = ids.new_full((max(tokens * k, room * 128),), -1)
    way_back[: len(choices)] = choices
    arrivals = is_for.view(held * size, -1).sum(1).cumsum(0).int()
    no_scales = x.new_full((room,), torch.nan, dtype=torch.float32)
    return (
        rows,
        no_scales,
        way_back,
        is_for.sum(1),
        arrivals,
        ids.new_empty(0),
        no_scales[:0].clone(),
    )


@operator(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids,"
    " Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales,"
    f" {_WORLD}) -> Tensor"
)
def combine(
    rows: Tensor,
    ids: Tensor,
    way_back: Tensor,
    arrivals: Tensor,
    scales: Tensor,
    name: str,
    size: int,
    rank: int,
    experts: int,
    global_bs: int = 0,
) -> Tensor:
    most, k = _most_tokens(ids, name, size, rank, experts, global_bs), ids.shape[1]
    require(rows.dtype in HALVES, "expand_x must be fp16 or bf16")
    require(len(rows) == most * size * min(experts // size, k), "expand_x must keep its rows")
    require((scales.shape, scales.dtype) == (ids.shape, torch.float32), "scales must be fp32")
    answers = rows.new_zeros(size * most * k, rows.shape[1])
    answers[way_back[: arrivals[-1]]] = rows[: arrivals[-1]]
    own = _sum(name, answers).view(size, most, k, -1)[rank, : len(ids)]
    return torch.einsum("tk,tkh->th", scales.double(), own).to(rows.dtype)
