"""What `cairn check --cards` and a start-up trial run of core's exchanges."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vllm_cairn import collectives
from vllm_cairn.checks import Example, Trial
from vllm_cairn.collectives import Group, tensor_group
from vllm_cairn.device import Device

# Each from one rank's [ranks, width] rows, and then from those of all the ranks.
_EXCHANGES: dict[str, tuple[Callable[[Group, Tensor], Tensor], Callable[[int, Tensor], Tensor]]] = {
    "all_reduce": (lambda group, x: group.all_reduce(x.clone()), lambda rank, xs: xs.sum(0)),
    "all_gather": (Group.all_gather, lambda rank, xs: xs.flatten(0, 1)),
    "reduce_scatter": (Group.reduce_scatter, lambda rank, xs: xs.sum(0)[rank, None]),
    "all_to_all": (lambda group, x: group.all_to_all(x)[0], lambda rank, xs: xs[:, rank]),
}


def _example(operation: str, group: Group, dtype: torch.dtype | None = None) -> Example:
    exchange, work_out = _EXCHANGES[operation]

    def everyones(device: Device) -> Tensor:
        return torch.randint(3, (group.size, group.size, 1024)).to(device.settings.dtype)

    def prepare(device: Device) -> Callable[[], Tensor]:
        return partial(exchange, group, everyones(device)[group.rank].to(device.torch_device))

    def alone(device: Device) -> Callable[[], Tensor]:
        return partial(work_out, group.rank, everyones(device))

    case = f"{group.size} ranks" + (f", {dtype}".replace("torch.", "") if dtype else "")
    return Example(operation, case, prepare, dtype=dtype, group=group, alone=alone)


def _like(operation: str, x: Tensor, group: Group, *_: Tensor) -> list[Example]:
    return [_example(operation, group, x.dtype)]


def examples() -> list[Example]:
    return [_example(operation, tensor_group()) for operation in _EXCHANGES]


TRIALS = [Trial(getattr(collectives, name), partial(_like, name)) for name in _EXCHANGES]
