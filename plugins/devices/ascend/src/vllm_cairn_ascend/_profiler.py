"""Tracing with torch_npu's profiler."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch_npu


def start_profile(config: Any, name: str) -> Callable[[], None]:
    """`config` is vLLM's `ProfilerConfig`. The function returned stops, and writes."""
    # torch_npu swallows its own errors, so with a bad folder it would seem to trace, and not.
    folder = Path(config.torch_profiler_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    # Not analysed here: torch_npu would stall the engine for it, and refuses in a daemon.
    handler = torch_npu.profiler.tensorboard_trace_handler(str(folder), name, analyse_flag=False)
    profiler = torch_npu.profiler.profile(
        activities=[
            torch_npu.profiler.ProfilerActivity.CPU,
            torch_npu.profiler.ProfilerActivity.NPU,
        ],
        record_shapes=config.torch_profiler_record_shapes,
        profile_memory=config.torch_profiler_with_memory,
        with_stack=config.torch_profiler_with_stack,
        with_flops=config.torch_profiler_with_flops,
        on_trace_ready=handler,
    )
    profiler.start()
    stop: Callable[[], None] = profiler.stop
    return stop
