"""What `cairn check --cards` and a start-up trial run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vllm_cairn.checks import Example, Scenario, Trial, cut_down, noise
from vllm_cairn.collectives import Group, tensor_group
from vllm_cairn.device import Device
from vllm_cairn.ops import Weight
from vllm_cairn_sp import ops

# More than a decode step has, in which a device may not fuse.
_TOKENS = 264

# What a rank gets, from each rank's [tokens, outputs] product.
_RESULTS: dict[str, Callable[[Group, Tensor], Tensor]] = {
    "gather_linear": lambda group, products: products.flatten(0, 1),
    "linear_scatter": lambda group, products: products.sum(0).chunk(group.size)[group.rank],
    "linear_sum": lambda group, products: products.sum(0),
}


def _example(
    operation: str, group: Group, rows: int, columns: int, dtype: torch.dtype | None = None
) -> Example:
    def inputs(device: Device) -> tuple[Tensor, Tensor]:
        tokens = _TOKENS + -_TOKENS % group.size
        return noise(device, group.size, tokens, columns), noise(device, rows, columns) / 32

    def prepare(device: Device) -> Callable[[], Tensor]:
        xs, matrix = inputs(device)
        weight = Weight(matrix, rows, columns, matrix.dtype)
        return partial(getattr(ops, operation), xs[group.rank], weight, group)

    def alone(device: Device) -> Callable[[], Tensor]:
        xs, matrix = inputs(device)
        return partial(_RESULTS[operation], group, xs.float() @ matrix.float().T)

    case = f"{group.size} ranks, {rows} by {columns}" + (f", {dtype}" if dtype else "")
    return Example(
        operation, case.replace("torch.", ""), prepare, dtype=dtype, group=group, alone=alone
    )


def _like(operation: str, x: Tensor, weight: Weight, group: Group) -> list[Example]:
    return [_example(operation, group, dtype=x.dtype, **cut_down(weight.rows, weight.columns))]


def examples() -> list[Example]:
    return [_example(operation, tensor_group(), 512, 1024) for operation in _RESULTS]


TRIALS = [Trial(getattr(ops, operation), partial(_like, operation)) for operation in _RESULTS]

SCENARIO = Scenario(
    "FlashComm",
    evidence="sharded_tokens",
    arguments=lambda folder: {"additional_config": {"enable_flashcomm1": True}},
)
