"""The functions of `torch_npu.npu` about the card itself, and those of `torch_npu.profiler`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from vllm_cairn_ascend_emulator._card import cards_per_host
from vllm_cairn_ascend_emulator._memory import usage

config = SimpleNamespace(allow_internal_format=False)


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    """A process has one emulated card, whichever number it selects."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return cards_per_host() if visible is None else len(list(filter(None, visible.split(","))))


def current_device() -> int:
    return 0


def set_device(device: torch.device) -> None:
    if device.index >= device_count():
        raise RuntimeError(f"There is no card {device.index}.")


def manual_seed_all(seed: int) -> None:
    """Random operators use the host's generator, which torch seeds itself."""


def mem_get_info(device: object = None) -> tuple[int, int]:
    return usage.total - usage.now, usage.total


def memory_reserved(device: object = None) -> int:
    return usage.now


def max_memory_reserved(device: object = None) -> int:
    return usage.peak


def reset_peak_memory_stats(device: object = None) -> None:
    usage.peak = usage.now


def empty_cache() -> None:
    """Nothing is cached."""


def profile(
    *,
    activities: Sequence[str],
    on_trace_ready: Callable[..., Any] | None,
    record_shapes: bool = False,
    profile_memory: bool = False,
    with_stack: bool = False,
    with_flops: bool = False,
) -> torch.profiler.profile:
    """A trace of the host alone. The switches are accepted: what they add would be the emulator."""
    host = [torch.profiler.ProfilerActivity.CPU]
    return torch.profiler.profile(activities=host, on_trace_ready=on_trace_ready)


def tensorboard_trace_handler(
    dir_name: str, worker_name: str | None = None, analyse_flag: bool = True
) -> Any:
    if Path(dir_name).is_file():  # The real one prints its error, and the trace is thrown away.
        return None
    return torch.profiler.tensorboard_trace_handler(dir_name, worker_name)
