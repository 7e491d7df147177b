"""Child processes, which have vLLM imported already and may change anything."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_cairn import StartupError


class Fork:
    """Runs `target` with its end of `pipe`."""

    def __init__(self, target: Callable[[Connection], object]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()

        def run() -> None:
            self.pipe.close()
            target(theirs)
            os._exit(0)  # Nothing of an engine needs taking down, and that would take seconds.

        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        theirs.close()

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            self._process.join()
            raise StartupError(
                f"A process of the plan ended with status {self._process.exitcode}.",
                "Set VLLM_LOGGING_LEVEL=DEBUG to see its log.",
            ) from None

    def close(self) -> None:
        self.pipe.close()
        self._process.kill()
        self._process.join()


def as_refusal(error: BaseException) -> StartupError:
    """What a start would end with. It can be sent to another process."""
    from vllm_cairn.adapted import explained

    traceback.print_exception(error)
    if isinstance(error := explained(error), StartupError):
        return error
    if isinstance(error, ValidationError):
        causes = (".".join(map(str, e["loc"])) + " " + e["msg"] for e in error.errors())
        return StartupError(f"vLLM refuses: {_line(' '.join(causes))}.", "")
    frames = traceback.extract_tb(error.__traceback__)
    place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return StartupError(f"{type(error).__name__} in {place}: {_line(str(error))}.", "")


def _line(text: str) -> str:
    return " ".join(text.replace("Value error, ", "").split())[:600].rstrip(".")
