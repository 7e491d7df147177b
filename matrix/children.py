"""Child processes with a time limit. They are forks of one that has imported vLLM."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import attrs

_SECONDS_TO_SHUT_DOWN = 10
_SHOW_STACKS = signal.SIGUSR2


class ChildError(Exception):
    """The child raised an exception, died or ran out of time."""


@attrs.frozen
class Job:
    function: str
    """As "module:name", so that the caller need not import it."""

    arguments: tuple[Any, ...]
    log: Path
    seconds: float


class Nursery:
    """The process that is forked. It ends with its caller, and ends a job's processes first."""

    def __init__(self, environment: dict[str, str], modules: Sequence[str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, environment, modules))
        self._process.start()
        theirs.close()

    def call(self, job: Job) -> Any:
        job.log.parent.mkdir(parents=True, exist_ok=True)
        self._pipe.send(job)
        if isinstance(result := self._pipe.recv(), ChildError):
            raise result
        return result

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def _serve(caller: Connection, environment: dict[str, str], modules: Sequence[str]) -> None:
    os.setsid()  # A signal to the caller's group must leave this process to clean up.
    os.environ.update(environment)
    for module in modules:
        import_module(module)
    with suppress(EOFError, ConnectionError):
        while True:
            caller.send(_supervise(caller.recv(), caller))


def _supervise(job: Job, caller: Connection) -> Any:
    context = multiprocessing.get_context("fork")
    answer, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, answer, theirs:
        child = context.Process(target=_work, args=(job, theirs, scratch))
        child.start()
        assert child.pid
        try:
            # Not the child's sentinel, which its own children would hold open.
            with os.fdopen(os.pidfd_open(child.pid)) as ending:
                ready = wait([answer, caller, ending.fileno()], job.seconds)
                if answer in ready:
                    result = answer.recv()
                    wait([ending.fileno()], _SECONDS_TO_SHUT_DOWN)
                    return result
            if ready:
                return ChildError("The process died.")
            with suppress(ProcessLookupError):
                os.killpg(child.pid, _SHOW_STACKS)
                time.sleep(0.3)
            return ChildError(f"There was no answer within {job.seconds:.0f} s.")
        finally:
            child.kill()  # It may not have a group yet.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join()


def _work(job: Job, answer: Connection, scratch: str) -> None:
    os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = scratch  # A killed engine leaves its sockets.
    with job.log.open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.register(_SHOW_STACKS)  # So that the log tells where each fork hung.
    try:
        answer.send(resolve_name(job.function)(*job.arguments))
    except Exception as error:
        answer.send(ChildError(f"{type(error).__name__}: {error}"))
        raise
