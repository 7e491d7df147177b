"""Telling a refusal from a failure, and Cairn's from vLLM's."""

import re
import traceback
from pathlib import Path

import vllm
from pydantic import ValidationError

from matrix.outcomes import Outcome, Status
from vllm_cairn import StartupError

_REFUSAL = re.compile(r"Cairn cannot start: (.*)")
_EXCEPTION = re.compile(r"(?:^|\] |\) )(?:\w+\.)*(\w*(?:Error|Exception)(?:: .*)?)$", re.MULTILINE)


def of_configuration(error: BaseException) -> Outcome:
    if isinstance(error, ValidationError):
        error = error.errors()[0].get("ctx", {}).get("error", error)
    if isinstance(error, StartupError):
        return Outcome(Status.CAIRN_REFUSED, str(error), early=True)
    # An error that vLLM did not raise on purpose is a fault, whatever its type.
    *_, place = None, *traceback.extract_tb(error.__traceback__)
    if (
        place
        and Path(place.filename).is_relative_to(Path(vllm.__file__).parent)
        and (place.line or "").startswith(("raise ", "assert "))
    ):
        return Outcome(Status.VLLM_REFUSED, str(error), early=True)
    return Outcome(Status.FAILED, f"{type(error).__name__}: {error}", early=True)


def of_engine(error: BaseException, log: str, started: bool) -> Outcome:
    """The cause arose in another process, so the log's first one says more than `error`."""
    if not started and (refusal := _REFUSAL.search(log)):
        return Outcome(Status.CAIRN_REFUSED, refusal[1])
    first = _EXCEPTION.search(log)
    return Outcome(Status.FAILED, first[1] if first else f"{type(error).__name__}: {error}")
