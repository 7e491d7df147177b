"""Giving up what was computed with weights that a worker has since replaced.

A call to the workers passes the scheduler by, so it hears of the change from the next step.
"""

import time
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class Outdating(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._steps = 0
        self._stale_media: list[str] = []
        self._stale: WeakSet[Request] = WeakSet()  # They wait with a cache, as sessions do.
        # The step in which each request began, or 0 if it took anything from a cache.
        self._began: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        output: Any = super().schedule(*arguments, **options)
        output.number = self._steps = self._steps + 1
        output.is_stale = False
        for new in output.scheduled_new_reqs:
            request = self.requests[new.req_id]
            self._began[request] = 0 if new.num_computed_tokens or new.mm_features else self._steps
            output.is_stale |= request in self._stale
            self._stale.discard(request)
        if self._stale_media:
            output.free_encoder_mm_hashes = [*output.free_encoder_mm_hashes, *self._stale_media]
            self._stale_media = []
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if getattr(model_runner_output, "outdates_caches", False):
            waiting = set(self.requests.values()).difference(self.running)
            self._stale.update(each for each in waiting if each.num_computed_tokens)
            self._forget_before(scheduler_output.number)
        elif scheduler_output.is_stale:
            self._forget_before(scheduler_output.number)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _forget_before(self, step: int) -> None:
        """Requests that rest on an earlier step start again, and their pending tokens are lost."""
        for request in [each for each in reversed(self.running) if self._began[each] < step]:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        self.kv_cache_manager.evict_blocks(set(range(1, self.kv_cache_config.num_blocks)))
        self.reset_connector_cache()
        media = self.encoder_cache_manager
        self._stale_media += [*media.cached, *media.get_freed_mm_hashes()]
        self.reset_encoder_cache()
