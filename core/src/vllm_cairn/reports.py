"""What the workers have counted, for code in the API server."""

from collections.abc import Mapping
from typing import Any

import attrs

from vllm_cairn._adapter.engine_calls import call_every_worker

__all__ = ["Report", "ask_workers"]


@attrs.frozen
class Report:
    """One worker's counters since it started."""

    engine: int
    """The data-parallel rank."""

    rank: int
    """The worker's rank within its engine."""

    statistics: Mapping[str, float]
    """What the `statistics` methods of its runner, stages and services return."""

    calls: Mapping[str, Mapping[str, int]]
    """As `kernels.kernel_calls` returns them."""

    objections: Mapping[str, str]
    """By operation, the setting that kept a call from its kernel."""

    versions: Mapping[str, str]
    """Those of "cairn", of "vllm" and of the plugins that it uses."""


async def ask_workers(engine_client: Any) -> list[Report]:
    """Ask all workers behind a server's `app.state.engine_client`. They answer between steps."""
    answers = await call_every_worker(engine_client, "cairn_report")
    return [Report(engine, rank, **fields) for (engine, rank), fields in answers.items()]
