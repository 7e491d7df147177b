"""The commands that the manual shows, and a shell that runs them as they are written."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

__all__: list[str] = []

_PATIENCE = 900


class Block(NamedTuple):
    """A shell block of a page, or a command for `./run` in one of its sentences."""

    page: str
    commands: tuple[str, ...]

    needs: str | None
    """What a first line of "# Needs ..." names."""


def blocks(root: Path) -> set[Block]:
    """Those of the README and the docs in the checkout at `root`."""
    found = set()
    for file in root / "README.md", *root.glob("docs/*.md"):
        page, text = str(file.relative_to(root)), file.read_text()
        for body in re.findall(r"(?ms)^```sh\n(.*?)^```", text):
            lines = re.sub(r"\s*\\\n\s*", " ", body).splitlines()
            commands = (re.sub(r"(^|\s+)# .*", "", line) for line in lines)
            needs = re.match(r"# Needs (.*)", body)
            found.add(Block(page, tuple(filter(None, commands)), needs[1] if needs else None))
        found |= {Block(page, (each,), None) for each in re.findall(r"`(\./run [^`]+)`", text)}
    return found


class Started(NamedTuple):
    """A command in the background, and the file that has its output."""

    process: subprocess.Popen[bytes]
    log: Path


class Shell:
    """Runs commands in `folder`, and in a network namespace that has only loopback.

    So they may listen on any interface and any port.
    """

    def __init__(self, folder: Path, namespace: str) -> None:
        self.folder = folder
        self._offline = ["ip", "netns", "exec", namespace, "env", "HF_HUB_OFFLINE=1"]
        foreign = "VIRTUAL_ENV", "PYTHON", "TOX_", "CAIRN_"
        own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self._variables = own | PRIVATE_ENVIRONMENT

    def run(self, command: str, online: bool = False, given: str = "") -> str:
        """The output of a command that must succeed. One that is `online` may download."""
        done = subprocess.run(
            [*(() if online else self._offline), "bash", "-ec", command],
            cwd=self.folder,
            env=self._variables,
            input=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_PATIENCE,
            check=False,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout[-6000:]}"
        return done.stdout

    @contextmanager
    def start(self, command: str) -> Iterator[Started]:
        """Run `command` until the block ends."""
        with tempfile.NamedTemporaryFile() as log:
            process = subprocess.Popen(
                [*self._offline, "bash", "-c", command],
                cwd=self.folder,
                env=self._variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                yield Started(process, Path(log.name))
            finally:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGTERM)
                    process.wait(30)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    @contextmanager
    def serve(self, command: str, port: int = 8000) -> Iterator[Started]:
        """As `start`, once the server is healthy."""
        probe = [*self._offline, "curl", "-sf", "--noproxy", "*", f"127.0.0.1:{port}/health"]
        with self.start(command) as started:
            deadline = time.monotonic() + _PATIENCE
            while subprocess.run(probe, capture_output=True, check=False).returncode:
                is_starting = started.process.poll() is None and time.monotonic() < deadline
                assert is_starting, f"{command}\n{started.log.read_text()[-6000:]}"
                time.sleep(0.5)
            yield started
