"""Defining Triton kernels, and sizing their grids to the card."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton

from vllm_cairn.kernels import Kernel

ABOVE, BELOW = 10, -10
"""Priorities. A kernel stands below a torch_npu operator that does the same in one launch."""


def kernel(
    moves: Callable[[Any], float] | None = None, multiplies: Callable[[Any], float] | None = None
) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, but only dtypes and constants choose a compilation, and never a step's sizes.

    For profilers and plans, `moves` gives the bytes of a launch, if those are not its tensors'
    whole, and `multiplies` the arithmetic of its products. They get the arguments as attributes.
    """

    def work(grid: object, compiled: object, arguments: dict[str, Any]) -> dict[str, float]:
        rules = {"bytes": moves, "flops": multiplies}
        return {key: rule(SimpleNamespace(**arguments)) for key, rule in rules.items() if rule}

    def define(function: Callable[..., None]) -> Any:
        declared = inspect.signature(function).parameters.values()
        names = [each.name for each in declared if "constexpr" not in str(each.annotation)]
        return triton.jit(function, do_not_specialize=names, launch_metadata=work)

    return define


def inlined(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(function)


def on_vector_cores(items: int) -> tuple[int]:
    """The grid of a kernel without `tl.dot`. Each program loops over its share of the `items`."""
    return (max(1, min(items, _cores()["num_vectorcore"])),)


def on_cube_cores(items: int) -> tuple[int]:
    """The grid of a kernel with `tl.dot`, whose programs each take a cube and two vector cores."""
    return (max(1, min(items, _cores()["num_aicore"])),)


@functools.cache
def _cores() -> dict[str, int]:
    properties: dict[str, int] = triton.runtime.driver.active.utils.get_device_properties("npu")
    return properties


def offer(
    operation: str,
    run: Callable[..., Any],
    accepts: Callable[..., bool] = lambda *arguments: True,
    priority: int = ABOVE,
) -> Kernel:
    """A kernel that the statistics count as "triton"."""
    return Kernel(operation, "triton", run, accepts, priority=priority)
