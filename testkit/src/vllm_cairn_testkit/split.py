"""Prefillers and decoders as real servers, in a network that reaches nothing else."""

import ctypes
import json
import multiprocessing
import operator
import os
import re
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import pytest
import requests

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

__all__: list[str] = []

_PATIENCE = 150
_NOISE = (
    "INFO|ulimit|Enforce eager|is experimental|checkpoint shards|SECURITY|chat template|^I\\d|^$"
)
# A pair of servers would spend most of its start on imports.
_PRELOADED = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.registry",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.v1.engine.core",
    "vllm_cairn._adapter.worker",
    __name__,
]


def require_isolation() -> None:
    """Mooncake listens on every interface, and asks nobody who they are."""
    names = [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]
    if names != ["lo"]:
        raise RuntimeError("Run this under: unshare --net sh -c 'ip link set lo up && exec ...'")


@pytest.fixture(scope="session")
def isolated() -> None:
    require_isolation()


def free_port() -> int:
    """With the next one free too, most likely."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Side:
    def __init__(self, process: Any, url: str, log: Path) -> None:
        self.process, self.url, self._log = process, url, log

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def ready(self) -> "Side":
        deadline = time.monotonic() + _PATIENCE
        while self.process.is_alive() and time.monotonic() < deadline and not self._has_failed():
            with suppress(requests.ConnectionError):
                requests.get(f"{self.url}/health", timeout=30).raise_for_status()
                return self
            time.sleep(0.1)
        raise RuntimeError("The server did not become ready.")

    def _has_failed(self) -> bool:
        return "EngineCore failed to start" in self.output()

    def post(self, body: Mapping[str, Any], **options: Any) -> requests.Response:
        route = "chat/completions" if "messages" in body else "completions"
        options.setdefault("timeout", _PATIENCE)
        return requests.post(f"{self.url}/v1/{route}", json=body, **options)

    def ask(self, body: Mapping[str, Any], **options: Any) -> Any:
        reply = self.post(body, **options)
        assert reply.ok, reply.text
        return reply.json()

    def prefill(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """What a proxy does first. Returns the body for the decoder."""
        first = {**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return {**body, "kv_transfer_params": self.ask(first)["kv_transfer_params"]}

    def metric(self, name: str, label: str = "") -> float:
        """Its sum over the engines."""
        text = requests.get(f"{self.url}/metrics", timeout=60).text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)", text, re.M)))

    def prompt_tokens(self, source: str) -> int:
        return int(self.metric("prompt_tokens_by_source_total", f'"{source}"'))

    def counted(self, name: str) -> int:
        """A counter of the first engine, summed over its ranks."""
        body = {"method": "cairn_statistics"}
        ranks = requests.post(f"{self.url}/collective_rpc", json=body, timeout=60).json()["results"]
        return sum(each.get(name, 0) for each in ranks)

    def wait_until_empty(self, seconds: float = 10) -> None:
        """Assert that all its blocks come back."""
        deadline = time.monotonic() + seconds
        while used := self.metric("kv_cache_usage_perc"):
            assert time.monotonic() < deadline, f"{used:.2%} of its blocks are still held"
            time.sleep(0.1)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


@contextmanager
def side(
    model: str,
    role: str,
    connector: str = "MooncakeConnectorV1",
    *,
    transfer: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] | None = None,
    namespace: str | None = None,
    **arguments: Any,
) -> Iterator[Side]:
    """Start `vllm serve` with these engine arguments. Wait for it with `ready`."""
    variables = {**os.environ, **PRIVATE_ENVIRONMENT, "VLLM_SERVER_DEV_MODE": "1"}
    variables |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "UCX_NET_DEVICES": "lo"}
    variables |= {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), **(environment or {})}
    host, port = variables["VLLM_HOST_IP"], free_port()
    config = {"kv_connector": connector, "kv_role": role, "kv_port": str(free_port())}
    given = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 8, "host": host}
    given |= {"kv_cache_memory_bytes": 64 << 20, "port": port, "api_server_count": 1}
    given |= {"kv_transfer_config": config | dict(transfer or {}), **arguments}
    if os.environ.get("CAIRN_DEVICE", "cpu") == "cpu":
        given["additional_config"] = {"cpu_threads": 1, **arguments.get("additional_config", {})}
    flags = [_flag(name.replace("_", "-"), value) for name, value in given.items()]

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.NamedTemporaryFile() as log:
        command = ["vllm", "serve", model, *flags]
        process = context.Process(target=_serve, args=(command, variables, log.name, namespace))
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # Its threads would not be forked.
            process.start()
        served = Side(process, f"http://{host}:{port}", Path(log.name))
        try:
            yield served
        except BaseException:
            lines = [line for line in served.output().splitlines() if not re.search(_NOISE, line)]
            print(f"The output of the {role}:", *lines, sep="\n")
            raise
        finally:
            served.signal(signal.SIGKILL)
            process.kill()
            process.join()


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{'' if value else 'no-'}{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def _serve(command: list[str], variables: dict[str, str], log: str, namespace: str | None) -> None:
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry
    from vllm.utils import system_utils

    os.setsid()
    if namespace and ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0):
        raise OSError(f"There is no way into the namespace {namespace}.")
    for descriptor in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = command
    vars(registry)["_run_in_subprocess"] = operator.call
    vars(system_utils)["cuda_is_in_bad_fork"] = lambda: False  # CUDA was only looked for.
    main()
