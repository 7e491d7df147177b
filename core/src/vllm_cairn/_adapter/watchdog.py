"""A small process beside each rank, which ends a rank that is suspended or stuck in a step.

vLLM notices a rank that exits, and then fails the waiting requests and shuts down. For a silent one
it would wait for ever, or time out without naming it. No thread of a suspended rank could help.
This file runs as that process, so it imports only the standard library.
"""

import faulthandler
import json
import mmap
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

_REMEDY = "If that is too soon, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS."
_SHOW_STACKS = signal.SIGRTMIN + 7


class Watchdog:
    """The rank's side. The other process ends with it, when their pipe closes."""

    def __init__(self, watched: dict[str, int], seconds: int) -> None:
        """`watched` has process ids by name: the rank's, and perhaps then its engine's."""
        shared = os.memfd_create("cairn-watchdog")
        os.ftruncate(shared, 8)
        self._beats = memoryview(mmap.mmap(shared, 8)).cast("Q")
        faulthandler.register(_SHOW_STACKS, 2)
        command = [sys.executable, "-I", "-S", __file__, json.dumps([watched, seconds, shared])]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[shared])
        os.close(shared)

    def beat(self) -> None:
        """Call it as a step begins and as it ends: an odd count says that one is under way."""
        self._beats[0] += 1


def _state_of(pid: int) -> str:
    """Linux's letter: T is suspended, and Z has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def _watch(watched: dict[str, int], seconds: int, shared: int) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # A suspended rank would outlive these.
        signal.signal(number, signal.SIG_IGN)
    (rank, *engines), beats = watched, memoryview(mmap.mmap(shared, 8)).cast("Q")

    def say(name: str, what: str) -> None:
        print(f"ERROR Cairn: {name} (pid {watched[name]}) {what}", file=sys.stderr, flush=True)

    # Turns, not the clock: if the whole server is suspended, so is this process.
    suspended, stuck, latest = dict.fromkeys(watched, 0), 0, 0
    while not select.select([sys.stdin], [], [], 1)[0] and _state_of(watched[rank]) != "Z":
        stuck, latest = stuck + 1 if beats[0] == latest and latest % 2 else 0, beats[0]
        for name, pid in watched.items():
            suspended[name] = suspended[name] + 1 if _state_of(pid) == "T" else 0
            if suspended[name] == 2:
                say(name, f"is suspended, and is ended unless it goes on within {seconds} s.")
            if suspended[name] > seconds:
                say(name, f"was suspended for {seconds} s, so it is ended. {_REMEDY}")
                os.kill(pid, signal.SIGKILL)
        if stuck == seconds and not suspended[rank]:
            say(
                rank, f"has been in one step for {seconds} s, so it is ended. {_REMEDY} It is here:"
            )
            os.kill(watched[rank], _SHOW_STACKS)
        elif stuck > seconds + 1:  # By now, ranks that wait for each other have all shown theirs.
            os.kill(watched[rank], signal.SIGKILL)
    # An engine that shuts down waits for its ranks. vLLM does not name one that is killed.
    for name in engines:
        if _state_of(watched[name]) == "Z":
            say(name, "died before its ranks.")


if __name__ == "__main__":
    _watch(*json.loads(sys.argv[1]))
