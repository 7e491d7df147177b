"""Adding the workers' series to what vLLM answers on /metrics."""

import asyncio
import logging
import time
from typing import Any

from prometheus_client import generate_latest
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_cairn import startup
from vllm_cairn.reports import Report, ask_workers
from vllm_cairn_metrics._families import Families

_log = logging.getLogger("vllm.cairn.metrics")

_PATIENCE = 1.0  # In seconds. A step may take far longer than a scrape is allowed to.


class Middleware:
    """It asks the workers only when it is scraped, so the series cost a step next to nothing."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._series = [each for _, each in startup.compose().offers("cairn_series")]
        self._reports: list[Report] = []
        self._reported_at = time.monotonic()
        self._asking: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_scrape = scope["type"] == "http" and scope["path"].endswith("/metrics")
        if not (is_scrape and (engine := scope["app"].state.engine_client)):
            await self._app(scope, receive, send)
            return
        addition = b""

        async def with_ours(message: Message) -> None:
            nonlocal addition
            if message["type"] == "http.response.start" and message["status"] == 200:
                headers = MutableHeaders(scope=message)
                if headers.get("content-type", "").startswith("text/plain"):
                    addition = await self._exposition(engine)
                    del headers["content-length"]
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                message["body"] = message.get("body", b"") + addition
            await send(message)

        await self._app(scope, receive, with_ours)

    async def _exposition(self, engine: Any) -> bytes:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._refresh(engine))
        await asyncio.wait([self._asking], timeout=_PATIENCE)
        name, age = engine.model_config.served_model_name, time.monotonic() - self._reported_at
        return generate_latest(Families(name, self._series, self._reports, age))

    async def _refresh(self, engine: Any) -> None:
        try:
            self._reports = await ask_workers(engine)
            self._reported_at = time.monotonic()
        except Exception:  # The engine is draining or dead, which the reports' age will show.
            _log.debug("The workers did not report.", exc_info=True)
