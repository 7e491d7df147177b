"""Making a failed start end in one message instead of tracebacks."""

import functools
import logging
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType

from vllm_cairn._adapter import damage
from vllm_cairn._adapter.layouts import explained
from vllm_cairn._adapter.model_faults import refusal_for
from vllm_cairn.errors import StartupError

_log = logging.getLogger("vllm.cairn")

_ENGINE_FAILED = "Engine core initialization failed"


@functools.cache
def print_startup_errors_plainly() -> None:
    """For vLLM's command line only: a program that embeds vLLM keeps its own handling."""
    previous = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(refusal := _damage_behind(explained(error)), StartupError):
            print(f"Cairn cannot start: {refusal}", file=sys.stderr)
        elif isinstance(error, RuntimeError) and str(error).startswith(_ENGINE_FAILED):
            # The engine's process has printed the cause; this stack only shows the waiting.
            print(error, file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = report


def _damage_behind(error: BaseException) -> BaseException:
    """vLLM reads a model's configuration before it asks the platform."""
    if isinstance(error, Exception) and not isinstance(error, StartupError):
        named = (Path(word.rpartition("--model=")[2]) for word in sys.argv[1:] if len(word) < 256)
        folders = (each for each in named if (each / "config.json").exists())
        try:
            StartupError.raise_all(fault for each in folders for fault in damage.in_config(each))
        except StartupError as refusal:
            return refusal
    return error


def in_vllms_process() -> bool:
    """As against the program's own, where an engine may run too."""
    return multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker"))


@contextmanager
def startup_phase() -> Iterator[None]:
    """In a process that vLLM made, turn a `StartupError` into its message and an exit."""
    try:
        try:
            yield
        except Exception as error:
            if refusal := refusal_for(error):
                _log.debug("The model's class failed.", exc_info=True)
                raise refusal from error
            raise
    except StartupError as error:
        if not in_vllms_process():
            raise
        _log.error("Cairn cannot start: %s", error)
        raise SystemExit(1) from None
