"""Counting what the schedulers decide, and making them preempt."""

import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

_COUNTED = (
    "steps_of_first_engine",
    "steps_of_other_engines",
    "scheduled_ahead",
    "chunks",
    "preemptions",
)


@contextmanager
def watched_schedulers(cramped: bool) -> Iterator[Callable[[], dict[str, int]]]:
    """Yields a reader of the counts. It holds for the engines that are forked meanwhile."""
    shared = {name: multiprocessing.get_context("fork").Value("q") for name in _COUNTED}
    schedule = Scheduler.schedule

    def counting(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        awaited = {each.request_id for each in scheduler.running if each.num_output_placeholders}
        output = schedule(scheduler, *arguments, **options)
        for name, count in _counts(scheduler, output, awaited).items():
            with shared[name].get_lock():
                shared[name].value += count
        return output

    with mock.patch.object(Scheduler, "schedule", counting), _full() if cramped else nullcontext():
        yield lambda: {name: count.value for name, count in shared.items()}


def _counts(scheduler: Any, output: Any, awaited: set[str]) -> Counter[str]:
    """`awaited` are the requests whose last tokens had not come back."""
    counts = Counter(preemptions=len(output.preempted_req_ids or ()))
    if scheduled := output.num_scheduled_tokens:
        first = not scheduler.parallel_config.data_parallel_index
        counts["steps_of_first_engine" if first else "steps_of_other_engines"] = 1
    for name in scheduled:
        request = scheduler.requests[name]
        counts["scheduled_ahead"] += name in awaited
        counts["chunks"] += request.num_computed_tokens < request.num_prompt_tokens
    return counts


@contextmanager
def _full() -> Iterator[None]:
    """The cache has no room for a decoding request, once for each, and vLLM preempts another.

    No count of blocks would do that for every family, drafter and layout.
    """
    allocate, preempt = KVCacheManager.allocate_slots, Scheduler._preempt_request
    denied: list[str] = []
    spared: set[str] = set()

    def grudging(manager: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        decoding = request.status == RequestStatus.RUNNING and request.num_output_tokens >= 3
        if decoding and request.request_id not in spared:
            denied.append(request.request_id)
            return None
        return allocate(manager, request, *arguments, **options)

    def relieving(*arguments: Any, **options: Any) -> Any:
        spared.update(denied)
        return preempt(*arguments, **options)

    with (
        mock.patch.object(KVCacheManager, "allocate_slots", grudging),
        mock.patch.object(Scheduler, "_preempt_request", relieving),
    ):
        yield
