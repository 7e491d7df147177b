"""`vllm serve` as a child process."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

__all__: list[str] = []

_PATIENCE = 600


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self._log = log

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.1)
        raise RuntimeError(f"The server did not become ready. Its output:\n{self.output()}")

    def wait_for_exit(self) -> int:
        return self.process.wait(_PATIENCE)

    def last_words(self) -> str:
        """The one message of a start that fails as it should: with no traceback and no abort."""
        status, output = self.wait_for_exit(), self.output()
        messages = [line for line in output.splitlines() if "Cairn cannot start" in line]
        assert (status, len(messages), "Traceback" in output) == (1, 1, False), output
        return messages[0]


@contextmanager
def server(*arguments: str, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Start `vllm serve *arguments` on a free loopback port, and end it with its children."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **PRIVATE_ENVIRONMENT, **(environment or {})},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield Server(process, port, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
