"""The operators that exchange between cards, from Huawei's documentation for Atlas A2 and A3."""

import math
import os
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator import _graphs
from vllm_cairn_ascend_emulator._card import card
from vllm_cairn_ascend_emulator._collectives import MIB, buffer_variable, communicators
from vllm_cairn_ascend_emulator._operators import HALVES, operator, require


def _sum(name: str, x: Tensor) -> Tensor:
    total = (x.float() if x.is_floating_point() else x).contiguous().clone()
    if not x.is_meta:
        communicators[name].backend.allreduce([total]).wait()
    return total


def _stack(name: str, x: Tensor) -> Tensor:
    group = communicators[name].backend
    room = x.new_zeros(group.size(), *x.shape)
    room[group.rank()] = x
    return _sum(name, room).to(x.dtype)


def _product(x1: Tensor, x2: Tensor, hcom: str) -> Tensor:
    # The manual allows 16 cards of an A3. vllm-ascend found that they do not work.
    cards = communicators[hcom].used_by("a fused product").size()
    require(cards in (2, 4, 8), "it takes 2, 4 or 8 cards")
    require(x1.dtype is x2.dtype in HALVES, "both must be fp16, or both bf16")
    require(x1.dim() == x2.dim() == 2 and x1.is_contiguous(), "x1 must be a contiguous matrix")
    require(256 <= x1.shape[1] == x2.shape[0] < 65535, "K must be from 256 to 65534")
    return (x1.float() @ x2.float()).to(x1.dtype)


@operator("npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom) -> Tensor")
def mm_all_reduce(x1: Tensor, x2: Tensor, hcom: str) -> Tensor:
    require(card() == "a2", "only an A2 has this operator")
    # ops-transformer's matmul_all_reduce_tiling.cpp takes the buffer's size from the variable.
    size = len(x1) * x2.shape[1] * x1.itemsize
    overrun = communicators[hcom].buffer <= size < buffer_variable()
    require(not overrun, "it would write past the communicator's buffer")
    return _sum(hcom, _product(x1, x2, hcom)).to(x1.dtype)


@operator(
    "npu_mm_reduce_scatter_base(Tensor input, Tensor x2, str hcom, int world_size, *,"
    " str? comm_mode=None) -> Tensor"
)
def mm_reduce_scatter(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, comm_mode: str | None = None
) -> Tensor:
    group = communicators[hcom].backend
    require(comm_mode == "aiv", "every comm_mode but aiv is for training")
    require(world_size == group.size(), "this is not the group's size")
    require(len(x1) % world_size == 0, "M must be a multiple of world_size")
    return _sum(hcom, _product(x1, x2, hcom)).chunk(world_size)[int(group.rank())].to(x1.dtype)


@attrs.frozen
class _World:
    """The arguments that dispatch and combine share."""

    name: str
    size: int
    rank: int
    experts: int
    global_bs: int = 0
    comm_alg: str = ""

    @property
    def held(self) -> int:
        return self.experts // self.size

    @property
    def layered(self) -> bool:
        if card() == "a3" or self.comm_alg:
            return self.comm_alg == "hierarchy"
        pcie, roce = os.getenv("HCCL_INTRA_PCIE_ENABLE"), os.getenv("HCCL_INTRA_ROCE_ENABLE")
        return pcie == "1" and roce == "0"

    def most_tokens(self, ids: Tensor, width: int) -> int:
        """On any card. Every limit is checked on the way."""
        size, group = self.size, communicators[self.name].used_by("MC2")
        require((size, self.rank) == (group.size(), group.rank()), "not the group's size and rank")
        require(
            self.experts <= 1024 and self.experts % size == 0, "the experts must be shared evenly"
        )
        require(ids.dtype is torch.int32 and ids.dim() == 2, "expert_ids must be int32 [tokens, k]")
        require(
            ids.shape[1] <= 16 and len(ids), "there must be tokens, with at most 16 experts each"
        )
        require(((ids >= 0) & (ids < self.experts)).all(), "an expert is out of range")
        require(ids.sort().values.diff().all(), "a token's experts must differ")
        most, rest = divmod(self.global_bs or len(ids) * size, size)
        require(not rest and len(ids) <= most, "global_bs must be the most tokens times cards")
        needed = (self._on_a3 if card() == "a3" else self._on_a2)(most, ids.shape[1], width)
        # ops-transformer's mc2_tiling_utils.cpp takes the buffer's size from the variable.
        buffer = communicators[self.name].buffer
        require(buffer == buffer_variable(), "the communicator's buffer must be HCCL_BUFFSIZE")
        require(needed <= buffer, f"HCCL_BUFFSIZE is too small: it needs {needed / MIB:.1f} MB")
        agreed = _stack(self.name, torch.tensor([most, buffer, self.layered], device=ids.device))
        require((agreed == agreed[0]).all(), "the cards differ in global_bs, buffer or algorithm")
        return most

    def _on_a3(self, tokens: int, k: int, width: int) -> int:
        require(self.comm_alg in ("", "fullmesh_v1"), "only the default comm_alg is emulated")
        require(2 <= self.size <= 768 and tokens <= 512, "at most 768 cards of 512 tokens each")
        require(1024 <= width <= 8192, "H must be from 1024 to 8192")
        outward, back = _aligned(_aligned(2 * width, 32) + 64, 512), _aligned(2 * width, 512)
        return 2 * (self.held * tokens * self.size * outward + (k + 1) * tokens * back)

    def _on_a2(self, tokens: int, k: int, width: int) -> int:
        require(self.comm_alg in ("", "fullmesh", "hierarchy"), "an A2 has no such comm_alg")
        # The manual lists 2 to 8 cards for the mesh, but elsewhere only 2, 4 or 8 whole hosts.
        allowed = (16, 32, 64) if self.layered else (16, 32, 64, 128, 256)
        require(self.size in allowed, f"the number of cards must be one of {allowed}")
        require(tokens <= 256, "at most 256 tokens on a card")
        require(width <= 7168 and width % 32 == 0, "H must be a multiple of 32, up to 7168")
        if not self.layered:
            return 2 * (tokens * self.size * min(self.held, k) * width * 2 + 2 * MIB)
        row = width * 2 + 4 * _aligned(k, 8) * 4
        return (self.experts + self.size // 4) * _aligned(tokens * row, 512) + 8 * MIB


def _aligned(size: int, step: int) -> int:
    return math.ceil(size / step) * step


def _routed(ids: Tensor) -> Tensor:
    """A capture runs an operator for its shapes alone, when no kernel has chosen experts yet."""
    if _graphs.recording() is None:
        return ids
    return torch.arange(ids.shape[-1], dtype=ids.dtype, device=ids.device).expand_as(ids)


_WORLD = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *"
_CHOICES = "int global_bs=0, str comm_alg=''"


@operator(
    f"npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, {_WORLD},"
    f" Tensor? expert_scales=None, {_CHOICES})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def dispatch(
    x: Tensor, ids: Tensor, *place: Any, expert_scales: Tensor | None = None, **choices: Any
) -> tuple[Tensor, ...]:
    world, (tokens, width), k = _World(*place, **choices), x.shape, ids.shape[1]
    require(expert_scales is not None or not world.layered, "the hierarchy needs expert_scales")
    require(expert_scales is None or card() == "a2", "an A3's mesh takes no expert_scales")
    require(x.dtype in HALVES and tokens == len(ids), "x must be fp16 or bf16, with a row each")
    most = world.most_tokens(ids := _routed(ids), width)

    def from_all(values: Tensor, filler: int = 0) -> Tensor:
        padded = torch.nn.functional.pad(values, (0, 0, 0, most - tokens), value=filler)
        return _stack(world.name, padded).flatten(0, 1)

    numbers = world.rank * world.held + torch.arange(world.held, device=x.device)
    is_for = from_all(ids, -1).flatten() == numbers[:, None]
    taken = numbers[:0] if x.is_meta else is_for.nonzero()[:, 1]
    room = most * world.size * min(world.held, k)
    rows = x.new_full((room, width), torch.nan)
    rows[: len(taken)] = from_all(x)[taken // k]
    way_back = ids.new_full((max(tokens * k, room * 128),), -1)
    way_back[: len(taken)] = taken
    arrivals = is_for.view(world.experts, -1).sum(1).cumsum(0).int()
    unwritten = x.new_full((room,), torch.nan, dtype=torch.float32)
    scales = unwritten[:0].clone()
    if expert_scales is not None:
        fits = (expert_scales.shape, expert_scales.dtype) == (ids.shape, torch.float32)
        require(fits, "expert_scales must be fp32 [tokens, k]")
        scales = unwritten.clone()
        scales[: len(taken)] = from_all(expert_scales).flatten()[taken]
        by_host = most * world.size * 2 * k * (world.size // 8)
        arrivals = torch.nn.functional.pad(arrivals, (0, by_host))
    return rows, unwritten, way_back, is_for.sum(1), arrivals, ids.new_empty(0), scales


@operator(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids,"
    " Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales,"
    f" {_WORLD}, Tensor? expand_scales=None, {_CHOICES}) -> Tensor"
)
def combine(
    rows: Tensor,
    ids: Tensor,
    way_back: Tensor,
    arrivals: Tensor,
    scales: Tensor,
    *place: Any,
    expand_scales: Tensor | None = None,
    **choices: Any,
) -> Tensor:
    world, k = _World(*place, **choices), ids.shape[1]
    require(expand_scales is not None or not world.layered, "the hierarchy needs expand_scales")
    require(rows.dtype in HALVES, "expand_x must be fp16 or bf16")
    require((scales.shape, scales.dtype) == (ids.shape, torch.float32), "scales must be fp32")
    most = world.most_tokens(_routed(ids), rows.shape[1])
    live = slice(0 if rows.is_meta else int(arrivals[world.experts - 1]))
    require(len(rows) == most * world.size * min(world.held, k), "expand_x must keep its rows")
    if world.layered and expand_scales is not None:
        weights = expand_scales[live]
    else:
        padded = torch.nn.functional.pad(scales, (0, 0, 0, most - len(ids)))
        weights = _stack(world.name, padded).flatten()[way_back[live]]
    sums = rows.new_zeros(world.size * most, rows.shape[1], dtype=torch.float32)
    sums.index_add_(0, way_back[live] // k, rows[live] * weights[:, None])
    return _sum(world.name, sums).chunk(world.size)[world.rank][: len(ids)].to(rows.dtype)
