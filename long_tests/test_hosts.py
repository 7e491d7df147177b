"""Two hosts serve one model. They are network namespaces, which need root and iproute2."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT
from vllm_cairn_testkit.reference import TOLERANCE, Reference

ADDRESSES = "10.213.0.1", "10.213.0.2"

CLIENT = """
import sys, urllib.request
body = sys.argv[1].encode()
request = urllib.request.Request(
    "http://127.0.0.1:8000/v1/completions", body, {"Content-Type": "application/json"}
)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open(request, timeout=120).read().decode())
"""


@pytest.fixture
def hosts():
    """Two namespaces that are joined by a cable, and by nothing to anything else."""
    names = [f"cairn-{os.getpid()}-{number}" for number in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with ExitStack() as undo:
        for name in names:
            ip(f"netns add {name}")
            undo.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.mark.parametrize("layout", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_the_nnodes_launch(hosts, tiny_qwen3, layout):
    serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tiny_qwen3, layout, "2"]
    serve += ["--nnodes", "2", "--master-addr", ADDRESSES[0], "--dtype", "float32"]
    roles = ["--host", "127.0.0.1"], ["--headless"]
    prompt = [5, 6, 7]
    body = {"prompt": prompt, "max_tokens": 8, "logprobs": 0, "seed": 0, "return_token_ids": True}

    with ExitStack() as undo:
        processes = []
        for rank, (host, role) in enumerate(zip(hosts, roles, strict=True)):
            own = {"VLLM_HOST_IP": ADDRESSES[rank], "GLOO_SOCKET_IFNAME": "cable"}
            process = subprocess.Popen(
                [*host, *serve, *role, "--node-rank", str(rank)],
                env=os.environ | PRIVATE_ENVIRONMENT | own,
                start_new_session=True,
            )
            undo.callback(process.wait)
            undo.callback(os.killpg, process.pid, signal.SIGKILL)
            processes.append(process)
        ask = [*hosts[0], sys.executable, "-c", CLIENT, json.dumps(body | {"ignore_eos": True})]
        deadline = time.monotonic() + 600
        while (reply := subprocess.run(ask, capture_output=True)).returncode:
            assert all(process.poll() is None for process in processes)
            assert time.monotonic() < deadline, reply.stderr
            time.sleep(1)

    (choice,) = json.loads(reply.stdout)["choices"]
    tokens = choice["token_ids"]
    rows = Reference(tiny_qwen3).logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    expected = [float(row[token]) for row, token in zip(rows, tokens, strict=True)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
    assert len(tokens) == 8
