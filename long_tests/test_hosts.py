"""Two hosts serve one model. They are network namespaces, which need root and iproute2."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT
from vllm_cairn_testkit.reference import TOLERANCE, Reference

ADDRESSES = "10.213.0.1", "10.213.0.2"
SERVE = "-m", "vllm.entrypoints.cli.main", "serve"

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


@pytest.fixture
def launch(hosts, tmp_path):
    """launch(host's number, *arguments of Python, **variables), which runs until the test ends."""
    processes = []
    # With this file, Ray takes its cluster for configured, and does not ask which cloud it is in.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")

    def start(number, *arguments, **variables):
        own = {"VLLM_HOST_IP": ADDRESSES[number], "GLOO_SOCKET_IFNAME": "cable"}
        process = subprocess.Popen(
            [*hosts[number], sys.executable, *arguments],
            env=os.environ | PRIVATE_ENVIRONMENT | own | {"HOME": str(tmp_path)} | variables,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start
    for process in reversed(processes):
        family = [] if process.poll() is not None else psutil.Process(process.pid).children(True)
        process.kill()
        process.wait()
        for child in family:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def wait_for(host, processes, *arguments):
    """The output of a Python program, once it succeeds on that host."""
    deadline = time.monotonic() + 600
    command = [*host, sys.executable, "-c", *arguments]
    while (reply := subprocess.run(command, capture_output=True)).returncode:
        assert all(process.poll() is None for process in processes)
        assert time.monotonic() < deadline, reply.stderr
        time.sleep(1)
    return reply.stdout


def check_answer(host, processes, model):
    prompt = [5, 6, 7]
    body = {"prompt": prompt, "max_tokens": 8, "logprobs": 0, "seed": 0, "return_token_ids": True}
    reply = wait_for(host, processes, CLIENT, json.dumps(body | {"ignore_eos": True}))
    (choice,) = json.loads(reply)["choices"]
    tokens = choice["token_ids"]
    rows = Reference(model).logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    expected = [float(row[token]) for row, token in zip(rows, tokens, strict=True)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
    assert len(tokens) == 8


@pytest.mark.parametrize("layout", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_the_nnodes_launch(hosts, launch, tiny_qwen3, layout):
    serve = [*SERVE, tiny_qwen3, layout, "2", "--nnodes", "2", "--master-addr", ADDRESSES[0]]
    serve += ["--dtype", "float32"]
    processes = [
        launch(0, *serve, "--node-rank", "0", "--host", "127.0.0.1"),
        launch(1, *serve, "--node-rank", "1", "--headless"),
    ]
    check_answer(hosts[0], processes, tiny_qwen3)


def test_ray_with_an_emulated_card_on_each_host(hosts, launch, tiny_qwen3):
    head = f"{ADDRESSES[0]}:6379"
    variables = {"CAIRN_DEVICE": "ascend-emulator", "RAY_USAGE_STATS_ENABLED": "0"}
    variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    start = ["-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    start += ["--resources", '{"NPU": 1}', "--num-cpus", "1", "--object-store-memory", "100000000"]
    serve = [*SERVE, tiny_qwen3, "--pipeline-parallel-size", "2", "--host", "127.0.0.1"]
    serve += ["--distributed-executor-backend", "ray", "--kv-cache-memory-bytes", "10000000"]
    serve += ["--max-num-seqs", "2", "--dtype", "float32"]

    # Short, because Ray puts sockets in it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        lead = ["--head", "--port", "6379", "--include-dashboard", "false", "--temp-dir", folder]
        processes = [launch(0, *start, *lead, "--node-ip-address", ADDRESSES[0], **variables)]
        connect = f"import socket; socket.create_connection(({ADDRESSES[0]!r}, 6379))"
        wait_for(hosts[1], processes, connect)
        follow = ["--address", head, "--node-ip-address", ADDRESSES[1]]
        processes.append(launch(1, *start, *follow, **variables))
        processes.append(launch(0, *serve, RAY_ADDRESS=head, **variables))
        # Each host has one card, so an answer needs both.
        check_answer(hosts[0], processes, tiny_qwen3)
