"""What Cairn adds to the server's routes, where only the whole HTTP request shows a fault."""

from fastapi import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_cairn._adapter import request_size

_WITH_SEVERAL_PROMPTS = "/v1/completions", "/v1/chat/completions/batch", "/invocations"


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        if path.endswith("/sleep"):
            await self._sleep(scope, receive, send)
        else:
            is_limited = path.endswith(_WITH_SEVERAL_PROMPTS)
            await self._app(scope, _limited(receive) if is_limited else receive, send)

    async def _sleep(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After a sleep that fails, vLLM leaves its scheduler paused, and other engines asleep."""
        engine = scope["app"].state.engine_client
        was_paused = await engine.is_sleeping()

        async def resume() -> None:
            if not was_paused:
                await engine.wake_up()

        async def watched(message: Message) -> None:
            if message.get("status", 200) in (400, 500):
                await resume()
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except Exception:
            await resume()
            raise


def _limited(receive: Receive) -> Receive:
    """It looks on while the route reads the body, so the server's own guards come first."""
    chunks: list[bytes] = []

    async def looking_on() -> Message:
        message = await receive()
        if message["type"] == "http.request":
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                why = request_size.objection_to_body(b"".join(chunks))
                chunks.clear()
                if why:
                    raise HTTPException(400, why)
        return message

    return looking_on
