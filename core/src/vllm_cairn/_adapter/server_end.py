"""Letting a server's clients and its supervisor know that it ends, and why."""

from __future__ import annotations

import argparse
import atexit
import functools
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from vllm_cairn import startup
from vllm_cairn._adapter import reaper
from vllm_cairn.errors import StartupError

if TYPE_CHECKING:
    import asyncio

    from starlette.types import ASGIApp, Receive, Scope, Send
    from vllm.v1.engine.async_llm import AsyncLLM

_CLOSING = {"message": "The server is shutting down.", "type": "ServiceUnavailable", "code": 503}

_MIDDLEWARE = "vllm_cairn._adapter.server_calls.Middleware", f"{__name__}.Middleware"

_may_serve, _engine_died = threading.Event(), threading.Event()


def add_to_server(parser: argparse.ArgumentParser) -> None:
    """Only a server's parser has the flag. What the user gives it is appended to this default."""
    if (middleware := parser.get_default("middleware")) is not None:
        with suppress(StartupError):  # The platform raises it when an engine is asked for.
            offers = startup.compose().offers("cairn_middleware")
            middleware = [*middleware, *(name.replace(":", ".") for _, name in offers)]
        parser.set_defaults(middleware=[*middleware, *_MIDDLEWARE])
        _may_serve.set()
        atexit.register(_exit_with_the_truth)  # This early, so that it comes after vLLM's own.


def watch_the_server() -> None:
    """Before it starts any engine."""
    from vllm import envs

    if _may_serve.is_set() and multiprocessing.parent_process() is None:
        reaper.start(f"{envs.VLLM_PROCESS_NAME_PREFIX}::")
        if "--headless" in sys.argv:
            _expect_a_signal()


@functools.cache
def _expect_a_signal() -> None:
    """A server without routes ends only when it is asked to, or when it has lost a rank."""
    heard, told = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(told)  # vLLM is yet to install its handlers, and would replace ours.

    def review() -> None:
        numbers = b""
        with suppress(BlockingIOError):
            numbers = os.read(heard, 1 << 16)
        if not {signal.SIGINT, signal.SIGTERM}.intersection(numbers):
            _engine_died.set()

    atexit.register(review)


def _exit_with_the_truth() -> None:
    """vLLM's server exits with 0 when it has lost its engine."""
    if _engine_died.is_set():
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


class Middleware:
    """An endpoint plugin would load only if VLLM_PLUGINS named it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from starlette.responses import JSONResponse

        app = self._app
        if scope["type"] == "lifespan" and (engine := scope["app"].state.engine_client):
            self._follow(engine)
        elif self._draining and scope["type"] == "http" and not scope["path"].endswith("/metrics"):
            app = JSONResponse({"error": _CLOSING}, 503, {"Connection": "close"})
        await app(scope, receive, send)

    def _follow(self, engine: AsyncLLM) -> None:
        from vllm.v1.engine.exceptions import EngineDeadError

        def ended(handler: asyncio.Task[None]) -> None:
            # vLLM 0.35's shutdown may cancel it before it has told the open requests, which would
            # then wait for ever, and so would the server, for their connections to close.
            if handler.cancelled():
                engine.output_processor.propagate_error(EngineDeadError())
            elif not self._draining and watches_signals:
                _engine_died.set()

        assert engine.output_handler is not None  # An engine made in an event loop has started it.
        engine.output_handler.add_done_callback(ended)
        if watches_signals := threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self._drain_on(number)

    def _drain_on(self, number: signal.Signals) -> None:
        if callable(vllms := signal.getsignal(number)):

            def handle(*arguments: object) -> None:
                self._draining = True
                vllms(*arguments)  # type: ignore[arg-type]

            signal.signal(number, handle)
