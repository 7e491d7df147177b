"""Sending the collectives of vLLM's layers through Cairn's, which graphs can hold."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import GroupCoordinator
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from vllm_cairn.collectives import Group


class CairnCommunicator(DeviceCommunicatorBase):
    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return self._group().summed(input_)

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self._group().joined(input_, dim)

    def _group(self) -> Group:
        return Group(self.rank_in_group, self.world_size, self.device_group)


def from_every_rank(value: Any, group: GroupCoordinator) -> list[Any]:
    """For start-up: each rank's picklable `value`."""
    values = [value] * group.world_size
    if group.world_size > 1:
        dist.all_gather_object(values, value, group=group.cpu_group)
    return values
