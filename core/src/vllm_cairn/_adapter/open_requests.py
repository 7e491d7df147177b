"""Failing the requests that are still open when the server stops its engine.

vLLM's shutdown may cancel its output handler before that has told them. They would then wait for
ever, and so would the server, for their connections to close.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio

    from starlette.types import ASGIApp, Receive, Scope, Send
    from vllm.v1.engine.async_llm import AsyncLLM


def add_to_server(parser: argparse.ArgumentParser) -> None:
    """Only a server's parser has the flag. What the user gives it is appended to this default."""
    if (middleware := parser.get_default("middleware")) is not None:
        parser.set_defaults(middleware=[*middleware, f"{__name__}.{Middleware.__name__}"])


class Middleware:
    """It changes no request. An endpoint plugin would load only if VLLM_PLUGINS named it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and (engine := scope["app"].state.engine_client):
            _fail_requests_at_shutdown(engine)
        await self._app(scope, receive, send)


def _fail_requests_at_shutdown(engine: AsyncLLM) -> None:
    from vllm.v1.engine.exceptions import EngineDeadError

    def fail(handler: asyncio.Task[None]) -> None:
        if handler.cancelled():
            engine.output_processor.propagate_error(EngineDeadError())

    assert engine.output_handler is not None  # An engine made in an event loop starts it at once.
    engine.output_handler.add_done_callback(fail)
