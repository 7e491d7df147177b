"""A small process beside a server, which ends the server's other processes if that is killed.

They would hold their cards and memory for ever, and no new server could start.
This file runs as that process, so it imports only the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_GRACE_SECONDS = 5

Process = tuple[int, str]
"""Its id and the time of its start, as an id alone may be given to another."""


@cache
def start(title: str) -> subprocess.Popen[bytes]:
    """For this process's descendants whose titles start so. No other is ever signalled."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), title]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def _living() -> dict[Process, int]:
    """Each one's parent."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, *others = file.read_bytes().rpartition(b")")[2].decode().split()
            if state != "Z":
                found[int(file.parent.name), others[17]] = int(parent)
    return found


def _signal(processes: set[Process], title: str, number: int) -> set[Process]:
    """Returns those that got it."""
    reached = set()
    for process in processes & _living().keys():
        with suppress(OSError):
            if Path(f"/proc/{process[0]}/cmdline").read_bytes().startswith(os.fsencode(title)):
                os.kill(process[0], number)
                reached.add(process)
    return reached


def _watch(server: int, title: str) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # The server may yet be killed while it drains.
        signal.signal(number, signal.SIG_IGN)
    family: set[Process] = set()
    turn = 0
    while os.getppid() == server:
        if turn % 8 == 0:  # Now, because orphans no longer say whose they were.
            living = _living()
            parents = {server, *(pid for pid, _ in family & living.keys())}
            family = {each for each in living if living[each] in parents or each in family}
        time.sleep(0.25)
        turn += 1
    if left := _signal(family, title, signal.SIGTERM):
        print(f"ERROR Cairn: the server (pid {server}) died, so its engines end.", file=sys.stderr)
        deadline = time.monotonic() + _GRACE_SECONDS
        while left & _living().keys() and time.monotonic() < deadline:
            time.sleep(0.1)
        _signal(left, title, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])
