"""Calls from the API server to the workers."""

from typing import Any


async def call_every_worker(engine_client: Any, method: str) -> dict[tuple[int, int], Any]:
    """The answers by engine and rank. `collective_rpc` would return only the first engine's."""
    client = engine_client.engine_core
    answers = await client.call_utility_all_async("collective_rpc", method)
    return {
        (engine, rank): answer
        for engine, own in zip(client.engine_ranks_managed, answers, strict=True)
        for rank, answer in enumerate(own)
    }
