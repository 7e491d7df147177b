"""HCCL's collectives, and the operators that hold one. An ACL graph takes them like any other."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from vllm_cairn.collectives import Group
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_ascend._kernels._nz import HALVES

_FUSED_DEPTHS = range(256, 65535)
# Huawei advises against the fused all-reduce in decode steps, which have no more tokens than this.
_MOST_DECODE_TOKENS = 256
_MOST_CHOICES, _MOST_EXPERTS = 16, 1024


def kernels(device: Device) -> list[Kernel]:
    is_a3 = "910_93" in torch_npu.npu.get_device_name(device.local_rank)
    # The fused products need direct links between their cards.
    on_host = device.settings.vllm_config.parallel_config.local_world_size
    sizes = [size for size in (2, 4, 8, 16 if is_a3 else 8) if size <= on_host]

    def takes_product(x: Tensor, weight: Weight, group: Group) -> bool:
        plain = weight.format == "plain" and x.dtype is weight.dtype in HALVES
        return plain and x.dim() == 2 and group.size in sizes and weight.columns in _FUSED_DEPTHS

    def takes_sum(x: Tensor, weight: Weight, group: Group) -> bool:
        return len(x) > _MOST_DECODE_TOKENS and group.size <= 8 and takes_product(x, weight, group)

    return [
        Kernel("all_reduce", "ascend", lambda x, group: dist.all_reduce(x, group=group.handle)),
        Kernel("all_gather", "ascend", partial(_into, dist.all_gather_into_tensor)),
        Kernel("reduce_scatter", "ascend", partial(_into, dist.reduce_scatter_tensor)),
        Kernel("all_to_all", "ascend", partial(_into, dist.all_to_all_single)),
        Kernel("gather_linear", "ascend", _gather_linear, takes_product),
        Kernel("linear_scatter", "ascend", _linear_scatter, takes_product),
        Kernel("linear_sum", "ascend", _linear_sum, takes_sum),
        Kernel("exchange_on_device", "ascend", _mc2, partial(_takes_mc2, is_a3)),
    ]


def _into(collective: Callable[..., object], x: Tensor, group: Group, out: Tensor) -> None:
    collective(out, x, group=group.handle)


def _name(group: Group) -> str:
    backend = group.handle._get_backend(torch.device("npu"))
    return str(backend.get_hccl_comm_name(group.rank))


def _gather_linear(x: Tensor, weight: Weight, group: Group) -> Tensor:
    product: Tensor = torch_npu.npu_all_gather_base_mm(
        x.contiguous(), weight.data.T, _name(group), group.size, gather_output=False
    )[0]
    return product


def _linear_scatter(x: Tensor, weight: Weight, group: Group) -> Tensor:
    product: Tensor = torch_npu.npu_mm_reduce_scatter_base(
        x.contiguous(), weight.data.T, _name(group), group.size
    )
    return product


def _linear_sum(x: Tensor, weight: Weight, group: Group) -> Tensor:
    product: Tensor = torch_npu.npu_mm_all_reduce_base(x.contiguous(), weight.data.T, _name(group))
    return product


def _mc2(
    choices: Sequence[Tensor],
    run: Callable[[Tensor, Tensor], Tensor],
    experts: int,
    most_tokens: int,
    group: Group,
) -> Tensor:
    x, weights, chosen = (each.contiguous() for each in choices)
    world = _name(group), group.size, group.rank, experts
    room = most_tokens * group.size
    rows, _, way_back, counts, arrivals, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
        x, chosen, *world, global_bs=room
    )
    total: Tensor = torch_npu.npu_moe_distribute_combine_v2(
        run(rows, counts), chosen, way_back, arrivals, weights, *world, global_bs=room
    )
    return total


def _takes_mc2(
    is_a3: bool, choices: Sequence[Tensor], _: object, experts: int, most: int, group: Group
) -> bool:
    (x, _, chosen), size = choices, group.size
    if is_a3:
        fits = size <= 768 and most <= 512 and 1024 <= x.shape[1] <= 8192
    else:
        meshed = size <= 8 or size in (16, 32, 64, 128, 256)
        fits = meshed and most <= 256 and x.shape[1] <= 7168 and x.shape[1] % 32 == 0
    few = chosen.shape[1] <= _MOST_CHOICES and experts <= _MOST_EXPERTS
    return fits and few and x.dtype in HALVES
