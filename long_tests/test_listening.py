"""On a single host, nothing but the HTTP port can be reached from the network."""

import ipaddress
import socket
import time

import httpx
import psutil
import pytest

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.servers import server

FLAGS = "--enforce-eager", "--kv-cache-memory-bytes=50000000", "--dtype=float32"
# Left to itself, gloo takes the address of the host's name, which may be loopback here by chance.
TELLING = """
import os
from vllm_cairn import hookimpl

@hookimpl
def cairn_services(worker):
    print("gloo is on", os.environ.get("GLOO_SOCKET_IFNAME"), flush=True)
    return []
"""


def open_ports(running):
    family = [parent := psutil.Process(running.process.pid), *parent.children(recursive=True)]
    found = set()
    for process in family:
        try:
            found |= {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    return {port for address, port in found if not ipaddress.ip_address(address).is_loopback}


def is_reachable_beyond_loopback(port):
    """By a link other than loopback, as far as the kernel's own choice of a listener goes."""
    with socket.socket(socket.AF_INET6) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, OTHER_LINK.encode())
        try:
            probe.bind(("::", port))
        except OSError:
            return True
    return False


OTHER_LINK = next(name for _, name in socket.if_nameindex() if name != "lo")


@pytest.mark.parametrize(
    "layout",
    ["--tensor-parallel-size=1", "--tensor-parallel-size=2", "--data-parallel-size=2"],
)
def test_only_loopback_is_listened_on(tmp_path, monkeypatch, install_plugin, layout):
    monkeypatch.setattr("vllm_cairn_testkit.servers.PRIVATE_ENVIRONMENT", {})
    for name in "GLOO_SOCKET_IFNAME", "VLLM_HOST_IP":
        monkeypatch.delenv(name)
    install_plugin("telling", TELLING)
    with server(tiny_architecture(tmp_path / "model", "qwen3_moe")[0], *FLAGS, layout) as running:
        while "gloo is on" not in running.output() and running.process.poll() is None:
            time.sleep(0.2)
        assert not any(map(is_reachable_beyond_loopback, open_ports(running)))
        running.wait_until_ready()
        assert httpx.post(f"{running.url}/v1/completions", json={"prompt": "a"}).is_success
        # vLLM's start-up store has the wildcard address, but is bound to the loopback link.
        assert not any(map(is_reachable_beyond_loopback, ports := open_ports(running)))
        assert len(ports) <= layout.startswith("--data")
        assert "gloo is on lo" in running.output()
