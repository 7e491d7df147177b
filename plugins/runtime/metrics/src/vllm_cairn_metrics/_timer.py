"""The host's time in a worker's steps."""

import time

from vllm_cairn.ledger import Schedule
from vllm_cairn.services import Service


class StepTimer(Service):
    order = -1000  # So that the other services' time counts.

    def __init__(self) -> None:
        self._started: float | None = None
        self._steps, self._seconds = 0, 0.0

    def preserve(self, schedule: Schedule) -> None:
        if schedule.counts:
            self._started = time.perf_counter()

    def rest(self) -> None:
        if self._started is not None:  # Or the step was an idle one.
            self._steps += 1
            self._seconds += time.perf_counter() - self._started
            self._started = None

    def statistics(self) -> dict[str, float]:
        return {"steps": self._steps, "step_host_seconds": self._seconds}
