"""Writing down how torch_npu was used, for comparison with the real package.

With `CAIRN_EMULATOR_RECORD=FILE`, a line of JSON is appended for each name that the emulator
offers, and for each distinct call of a torch_npu operator with the shapes of its results.
Calls of torch's own operators are far more varied, so one stands for all that come from the same
line with the same dtypes, and with the same tensors contiguous. A Triton kernel gets a line
for each time that it would be compiled.
"""

import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from vllm_cairn_ascend_emulator._nested import mapped, tensors_in

_FILE = os.environ.get("CAIRN_EMULATOR_RECORD")
_INSIDE = tuple(f"{Path(file).parent}/" for file in (__file__, torch.__file__))
_seen: set[object] = set()


def record_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    if _FILE:
        named = {key: mapped(value, _describe) for key, value in kwargs.items()}
        args, result = mapped((args, result), _describe)
        _write({"operator": name, "args": args, "kwargs": named, "result": result})


def record_aten(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if not _FILE:
        return
    tensors = tensors_in([args, list(kwargs.values())])
    kind = operator, caller(), *((tensor.dtype, tensor.is_contiguous()) for tensor in tensors)
    if kind not in _seen:
        _seen.add(kind)
        named = {key: mapped(value, _describe) for key, value in kwargs.items()}
        name = operator.name().removeprefix("aten::")
        _write({"aten": name, "args": mapped(args, _describe), "kwargs": named, "from": kind[1]})


def record_kernel(function: Any, *specialization: Mapping[str, Any]) -> None:
    if _FILE:
        parts = dict(zip(("signature", "constants", "options"), specialization, strict=True))
        _write({"triton": f"{function.__module__}:{function.__name__}", **parts})


def caller() -> str:
    """The innermost running line that is neither torch's nor the emulator's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_INSIDE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "torch"


def record_names(module: ModuleType) -> None:
    if _FILE:
        for name, value in _names(module, module.__name__):
            parameters = (
                list(inspect.signature(value).parameters) if inspect.isfunction(value) else []
            )
            _write({"name": name, "parameters": parameters})


def _names(owner: object, path: str) -> Iterator[tuple[str, object]]:
    for name, value in vars(owner).items():
        private = name.startswith("_") and isinstance(owner, type)
        if not private and not name.startswith("__"):
            yield f"{path}.{name}", value
            if isinstance(value, ModuleType | SimpleNamespace | type):
                yield from _names(value, f"{path}.{name}")


def _describe(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if not isinstance(value, torch.Tensor):
        return value
    return {"shape": value.shape, "stride": value.stride(), "dtype": str(value.dtype)}


def _write(entry: object) -> None:
    line = json.dumps(entry, default=str)
    if _FILE and line not in _seen:
        _seen.add(line)
        with Path(_FILE).open("a") as file:
            print(line, file=file)
