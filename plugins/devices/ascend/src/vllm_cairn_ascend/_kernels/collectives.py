"""HCCL's collectives, which an ACL graph holds like any other operator."""

import torch
import torch.distributed as dist

from vllm_cairn.collectives import Group
from vllm_cairn.kernels import Kernel


def _all_reduce(x: torch.Tensor, group: Group) -> None:
    dist.all_reduce(x, group=group.handle)


def _all_gather(x: torch.Tensor, group: Group, out: torch.Tensor) -> None:
    dist.all_gather_into_tensor(out, x, group=group.handle)


KERNELS = [Kernel("all_reduce", "ascend", _all_reduce), Kernel("all_gather", "ascend", _all_gather)]
