"""However a server ends, its supervisor can tell why, and nothing of it stays."""

import socket
import time

import httpx
import psutil
import pytest

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.servers import server

FLAGS = "--enforce-eager", "--kv-cache-memory-bytes=200000000", "--dtype=float32"
TWO_ENGINES = "--data-parallel-size=2"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("long"), "qwen3", max_position_embeddings=32000)


def family_of(running):
    running.wait_until_ready()
    time.sleep(5)  # A process is known to the reaper a few seconds after its start.
    return psutil.Process(running.process.pid).children(recursive=True)


def left_of(family):
    _, alive = psutil.wait_procs(family, timeout=20)
    return [each.cmdline() for each in alive if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("layout", ["--tensor-parallel-size=2", TWO_ENGINES])
def test_a_killed_server_leaves_nothing(model, layout):
    with server(model, *FLAGS, layout) as running:
        family = family_of(running)
        running.process.kill()
        assert left_of(family) == []
        assert "died, so its engines end" in running.output()


@pytest.mark.parametrize("layout", ["--tensor-parallel-size=1", TWO_ENGINES])
def test_a_lost_engine_is_a_failure(model, layout):
    with server(model, *FLAGS, layout) as running:
        family = family_of(running)
        next(each for each in family if "EngineCore" in each.cmdline()[0]).kill()
        assert running.wait_for_exit() == 1, running.output()
        assert left_of(family) == []


def test_a_draining_server_turns_new_requests_away_and_finishes_the_old(model):
    body = {"prompt": [1, 2], "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with server(model, *FLAGS, "--shutdown-timeout=120") as running:
        running.wait_until_ready()
        with httpx.stream("POST", f"{running.url}/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            running.process.terminate()
            while "shutdown triggered" not in running.output():
                time.sleep(0.01)
            late = httpx.post(f"{running.url}/v1/completions", json=body)
            others = [httpx.get(f"{running.url}/{path}") for path in ("health", "metrics")]
            *_, last, done = lines
        assert [each.status_code for each in (late, *others)] == [503, 503, 200]
        assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
        assert running.wait_for_exit() == 0


@pytest.mark.parametrize("asked", [True, False], ids=["stopped", "loses its engine"])
def test_the_status_of_a_server_without_routes(model, asked):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    second = TWO_ENGINES, "--data-parallel-size-local=1", "--data-parallel-start-rank=1"
    with server(
        model, *FLAGS, *second, f"--data-parallel-rpc-port={port}", "--headless"
    ) as running:
        while "in headless mode" not in running.output() and running.process.poll() is None:
            time.sleep(0.2)
        time.sleep(5)
        children = psutil.Process(running.process.pid).children()
        if asked:
            running.process.terminate()
        else:
            max(children, key=lambda each: each.memory_info().rss).kill()
        assert running.wait_for_exit() == (0 if asked else 1)
