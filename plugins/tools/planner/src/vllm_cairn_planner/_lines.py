"""The source line that a launch comes from."""

import sys
from functools import cache
from types import FrameType

_PLUMBING = (
    *("contextlib", "multiprocessing", "torch", "triton", "typing_extensions"),
    *("vllm.ir", "vllm.model_executor.custom_op"),
    *("vllm_cairn.capture", "vllm_cairn.deferred", "vllm_cairn.kernels"),
    *("vllm_cairn_ascend_emulator", "vllm_cairn_planner"),
)


def calling_line() -> str:
    """The innermost line that is no plumbing, and then the nearest in another package."""
    frame: FrameType | None = sys._getframe(1)
    lines: dict[str, str] = {}
    while frame and len(lines) < 2:
        module = frame.f_globals.get("__name__", "")
        if not _passes(module) and frame.f_code.co_name != "__torch_function__":
            package, file = module.partition(".")[0], frame.f_code.co_filename.rpartition("/")[2]
            line = f"{package.removeprefix('vllm_cairn_')}/{file}:{frame.f_lineno}"
            lines.setdefault(package, line)
        frame = frame.f_back
    return " from ".join(lines.values())


@cache
def _passes(module: str) -> bool:
    return any(f"{module}.".startswith(f"{each}.") for each in _PLUMBING)
