"""A fault in mid-stream ends the clients' wait, the server and all its processes."""

import asyncio
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version

import httpx
import psutil
import pytest
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.servers import server

TIMEOUT, PATIENCE = 8, 60
FLAGS = "--enforce-eager --max-model-len 32000 --kv-cache-memory-bytes 200000000 --dtype float32"
# Each layout's flag, the title of its second rank's process, and what the log calls that.
LAYOUTS = {
    "TP": ("--tensor-parallel-size=2", "Worker_TP1", r"Rank 1\b|VllmWorker-1"),
    "PP": ("--pipeline-parallel-size=2", "Worker_PP1", r"Rank 1\b|VllmWorker-1"),
    "DP": ("--data-parallel-size=2", "Worker_DP1", r"engine 1\b|EngineCore_DP1"),
    "DP engine": ("--data-parallel-size=2", "EngineCore_DP1", r"engine 1\b"),
    "alone": ("--tensor-parallel-size=1", "EngineCore", r"Rank 0\b"),
}
SABOTEUR = """
import os, time

@hookimpl
def cairn_stages():
    import torch.distributed as dist
    from vllm_cairn.step import Stage

    class Saboteur(Stage):
        def forward(self, view, proceed):
            if dist.get_rank() == 1 and os.path.exists(os.environ["SIGN"]):
                {}
            return proceed()

    return [Saboteur()]
"""
# On the event loop's own thread, the shutdown always wins its race with the output handler.
HASTY = """
import os

class Stop:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def sending(message):
            if os.path.exists(os.environ["SIGN"]):
                scope["app"].state.engine_client.shutdown()
            await send(message)

        await self.app(scope, receive, sending)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"max_position_embeddings": 32000}
    return tiny_architecture(tmp_path_factory.mktemp("moe"), "qwen3_moe", **sizes)[0]


def stream(url, started):
    """The last that a client hears."""
    body = {"prompt": [1, 2], "max_tokens": 30000, "ignore_eos": True, "stream": True}
    lines = []
    try:
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=120) as response:
            for line in filter(None, response.iter_lines()):
                lines.append(line)
                started.append(True)
    except httpx.RemoteProtocolError:
        return "closed"
    return " ".join(lines[-2:])


def is_healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", timeout=2).is_success
    return False


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def suffer(model, layout, fault, limit, *flags, **variables):
    """`fault` gets the server's process and its rank's. Returns the log, and the clients' ends."""
    flag, title, _ = LAYOUTS[layout]
    variables["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = str(TIMEOUT)
    with (
        ThreadPoolExecutor() as pool,
        server(
            model, flag, "--api-server-count=1", *FLAGS.split(), *flags, environment=variables
        ) as running,
    ):
        running.wait_until_ready()
        signs = [], []
        clients = [pool.submit(stream, running.url, each) for each in signs]
        while not all(signs):
            assert not any(client.done() for client in clients), running.output()
            time.sleep(0.05)
        parent = psutil.Process(running.process.pid)
        family = [parent, *parent.children(recursive=True)]
        (rank,) = (each for each in family if each.cmdline()[0].endswith(title))
        fault(parent, rank)
        started = time.monotonic()
        while any(map(is_alive, family)) and time.monotonic() < started + limit:
            time.sleep(0.1)
        print(f"ended after {time.monotonic() - started:.1f} s")
        assert [each.cmdline() for each in family if is_alive(each)] == [], running.output()
        assert not is_healthy(running.url)
        return running.output(), [client.result(5) for client in clients]


def assert_failed_and_named(outcome, layout, cause):
    log, endings = outcome
    assert all('"error"' in ending for ending in endings), endings
    named = (line for line in log.splitlines() if re.search(LAYOUTS[layout][2], line))
    assert any(re.search(cause, line) for line in named), log


@pytest.mark.parametrize("layout", ["TP", "PP", "DP", "DP engine"])
def test_a_killed_rank(model, layout):
    outcome = suffer(model, layout, lambda _, rank: rank.kill(), PATIENCE)
    assert_failed_and_named(outcome, layout, "died")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_suspended_rank(model, layout):
    outcome = suffer(model, layout, lambda _, rank: rank.suspend(), TIMEOUT + PATIENCE)
    assert_failed_and_named(outcome, layout, "is suspended")


@pytest.mark.parametrize(
    ("deed", "cause"),
    [("time.sleep(999)", "has been in one step"), ("dist.send(None, 0)", "failed in a step")],
    ids=["stuck", "a failed collective"],
)
def test_a_rank_that_goes_wrong(model, install_plugin, tmp_path, deed, cause):
    install_plugin("saboteur", SABOTEUR.format(deed))
    sign = tmp_path / "sign"
    outcome = suffer(model, "TP", lambda *_: sign.touch(), TIMEOUT + PATIENCE, SIGN=str(sign))
    assert_failed_and_named(outcome, "TP", cause)


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("PP", lambda parent, _: parent.terminate()),
        ("DP", lambda parent, _: os.killpg(parent.pid, signal.SIGINT)),
    ],
    ids=["SIGTERM", "Ctrl-C"],
)
def test_a_signal_in_mid_stream(model, layout, fault):
    _, endings = suffer(model, layout, fault, PATIENCE)
    assert not any('"finish_reason":"length"' in ending for ending in endings)


def test_a_shutdown_that_overtakes_the_output_handler(model, tmp_path, monkeypatch):
    (tmp_path / "hasty.py").write_text(HASTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    sign, flag = tmp_path / "sign", "--middleware=hasty.Stop"
    _, endings = suffer(model, "alone", lambda *_: sign.touch(), PATIENCE, flag, SIGN=str(sign))
    assert all('"error"' in ending for ending in endings), endings


def test_vllm_alone_leaves_requests_waiting_then_before_0_36(model, monkeypatch):
    """Once 0.35 is dropped, server_end.py need not fail the open requests."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    async def last_word():
        sizes = {"max_model_len": 32000, "kv_cache_memory_bytes": 200_000_000}
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(str(model), enforce_eager=True, **sizes))
        try:
            params = SamplingParams(max_tokens=30000, ignore_eos=True)
            outputs = await engine.add_request("a", {"prompt_token_ids": [1, 2]}, params)
            await outputs.get()
        finally:
            engine.shutdown()
        await asyncio.wait([engine.output_handler])
        return outputs.output

    assert isinstance(asyncio.run(last_word()), Exception) == (version("vllm") >= "0.36")
