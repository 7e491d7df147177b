"""Loads that run beside the steps, and giving up those that a connector has lost track of."""

import math
import time
from collections.abc import Set

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

# After an exception, a load that did begin has this long to end, and to stop writing to its blocks.
GRACE_SECONDS = 5.0

LOADS_IN_DOUBT = -1
"""Among a report's `invalid_block_ids`: a connector raised, and for whose load is unknown.

Any load that is under way and then fails is recomputed, whatever `kv_load_failure_policy` says.
"""


class BackgroundLoads:
    def __init__(self) -> None:
        self._waiting: Set[str] = set()
        self._new: Set[str] = set()
        self._deadlines: dict[str, float] = {}
        self._given_up: set[str] = set()

    def follow(self, loading: Set[str]) -> None:
        """`loading` has the requests that wait in this step."""
        self._new, self._waiting = loading - self._waiting, loading
        self._deadlines |= dict.fromkeys(self._new, math.inf)
        self._given_up -= self._new

    def doubt(self, only_new: bool) -> None:
        """A call has raised that starts this step's loads, or else one that concerns them all."""
        suspects = self._new if only_new else set(self._deadlines)
        deadline = time.monotonic() + (0 if only_new and len(suspects) == 1 else GRACE_SECONDS)
        for name in suspects:
            self._deadlines[name] = min(self._deadlines[name], deadline)

    def complete(self, results: KVConnectorTransferResults) -> None:
        """Add those that are overdue as failed. The scheduler must hear of each load just once."""
        late = results.finished_recving & self._given_up
        finished, now = results.finished_recving - late, time.monotonic()
        overdue = {name for name, at in self._deadlines.items() if at <= now} - finished
        results.finished_recving = finished | overdue
        results.failed_recving = results.failed_recving - late | overdue
        self._given_up = self._given_up - late | overdue
        for name in results.finished_recving:
            self._deadlines.pop(name, None)
