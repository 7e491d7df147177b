"""A stand-in for Triton-Ascend's driver: a kernel's launch is a task, which the interpreter runs.

The rules are those of `JITFunction.run` and `NPUUtils` in triton-ascend 3.2.0.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator import _card, _graphs, _recording, _streams
from vllm_cairn_ascend_emulator._clock import emulated
from vllm_cairn_ascend_emulator._memory import NZ, Allocation, allocation_of, on_device, to_host

__all__ = ["Report", "compilations", "scrutiny"]

compilations: Counter[str] = Counter()
"""How often each kernel would have been compiled."""

_MOST_PROGRAMS = 65535
_CUBE_CORES = {"a2": 20, "a3": 24}
_TYPES = {
    **{torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.bool: "i1"},
    **{torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
    torch.uint8: "u8",
}
_compiled: set[object] = set()


@attrs.frozen
class Report:
    """What one launch did, and what its `launch_metadata` has `declared`."""

    name: str
    programs: int
    arithmetic: int
    accessed_bytes: int
    distinct_bytes: int
    declared: Mapping[str, Any]


_reports: list[Report] | None = None


@contextmanager
def scrutiny() -> Iterator[list[Report]]:
    """Within the block, launches are reported, and a race between programs is an error."""
    global _reports
    _reports = []
    try:
        yield _reports
    finally:
        _reports = None


def install() -> None:
    import triton

    def properties(device: object) -> dict[str, int]:
        cores = _CUBE_CORES[_card.card()]
        return {"max_shared_mem": 1, "num_aicore": cores, "num_vectorcore": 2 * cores}

    driver = SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=properties),
        get_current_target=lambda: SimpleNamespace(backend="npu"),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = _launch


@emulated
def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    options = {key: kwargs.pop(key) for key in list(kwargs) if key not in kernel.arg_names}
    bound = kernel.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    _compile(kernel, bound.arguments, options)
    if not warmup:
        grid = grid(bound.arguments) if callable(grid) else grid
        if not 0 < math.prod(grid) <= _MOST_PROGRAMS:
            raise RuntimeError(f"{kernel.__name__} has a grid of {grid}.")
        executor(kernel, grid, bound.arguments)


def _compile(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    signature, constants, alignments = {}, {}, []
    for parameter in kernel.params:
        name, value = parameter.name, arguments[parameter.name]
        is_special = not parameter.do_not_specialize
        if not parameter.is_constexpr:
            signature[name] = _type_of(f"{kernel.__name__}'s {name}", value)
            if is_special and isinstance(value, int | Tensor):
                alignments.append((value if isinstance(value, int) else value.data_ptr()) % 16 == 0)
        if (
            parameter.is_constexpr
            or value is None
            or (is_special and type(value) is int and value == 1)
        ):
            constants[name] = value
    key = kernel.fn, *signature.values(), *constants.items(), *alignments, *options.items()
    if key not in _compiled:
        if _graphs.recording() is not None:
            raise RuntimeError(f"{kernel.__name__} would be compiled and loaded during a capture.")
        _compiled.add(key)
        compilations[kernel.__name__] += 1
        _recording.record_kernel(kernel.fn, signature, constants, options)


def _type_of(name: str, value: object) -> str:
    if isinstance(value, Tensor):
        if not on_device(value):
            raise RuntimeError(f"{name} is a tensor of the host.")
        if value.dtype not in _TYPES or allocation_of(value).format == NZ:
            raise RuntimeError(f"{name} is in a dtype or a format that Triton-Ascend cannot read.")
        return f"*{_TYPES[value.dtype]}"
    if type(value) is int:
        return "i32" if -(2**31) <= value < 2**31 else "i64"
    if type(value) not in (scalars := {bool: "i1", float: "fp32", type(None): "*i8"}):
        raise TypeError(f"{name} is a {type(value).__name__}, which Triton does not take.")
    return scalars[type(value)]


def declared(kernel: Any, grid: Sequence[int], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """A launch's "bytes" and "flops", as Triton's profiler asks a kernel for them."""
    whole = sum(each.nbytes for each in arguments.values() if isinstance(each, Tensor))
    own = kernel.launch_metadata(grid, None, arguments) if kernel.launch_metadata else {}
    return {"bytes": whole, "flops": 0, **own}


def _execute(kernel: Any, grid: Sequence[int], arguments: Mapping[str, Any]) -> None:
    from vllm_cairn_ascend_emulator._interpreter import interpret

    name = kernel.__name__
    memory = {key: allocation_of(value) for key, value in arguments.items() if on_device(value)}
    hosts = {key: to_host(value) if key in memory else value for key, value in arguments.items()}
    writes: list[Allocation] = []

    def run() -> None:
        _streams.calls[f"triton.{name}"] += 1
        expected = {} if _reports is None else declared(kernel, grid, hosts)
        try:
            seen = interpret(kernel, grid, hosts, _reports is not None)
        except ValueError as broken:
            raise RuntimeError(f"{name}: {broken}") from broken
        writes[:] = (memory[key] for key in seen.written)
        if _reports is not None:
            counts = seen.programs, seen.arithmetic, seen.accessed_bytes, seen.distinct_bytes
            _reports.append(Report(name, *counts, expected))

    task = _graphs.Task(name, run, list(memory.values()), writes)
    if (tasks := _graphs.recording()) is None:
        _graphs.run(task)
    else:
        tasks.append(task)


executor: Callable[[Any, Sequence[int], Mapping[str, Any]], None] = _execute
"""A dry run has its own."""
