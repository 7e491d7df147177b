"""Keeping one request from stalling the others."""

import re
import time
from collections import deque
from typing import Any

from cachetools import LRUCache
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_cairn import startup

# How vLLM names the prompts of one HTTP call, and the `n` choices of a prompt.
_OF_A_CALL = re.compile(r"(?:\d+_)?((?:chat)?cmpl-.+?)[-_]\d+(?:-\w{8})?|\d+_(.+)")
_MOST_PROBED = 64
_READY = RequestStatus.WAITING, RequestStatus.PREEMPTED


class SharingSteps(Scheduler):
    """Where steps are slow, long prompts go one at a time, and short requests go beside them."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._budget, config = self.max_num_scheduled_tokens, self.scheduler_config
        device = startup.device_class(startup.compose())
        is_default = config.long_prefill_token_threshold == device.prompt_chunk
        self._chunk = config.long_prefill_token_threshold if is_default else 0

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        if not 0 < self._chunk < self._budget:
            return super().schedule(*arguments, **options)
        if held := self._behind_a_long_prompt():
            self.waiting.remove_requests(held)
        # vLLM lets a lone prompt fill the steps in flight, for which the next request would wait.
        alone = len(self.running) + len(self.waiting) == 1
        self.max_num_scheduled_tokens = self._chunk if alone else self._budget
        try:
            return super().schedule(*arguments, **options)
        finally:
            self.waiting.prepend_requests(reversed(held))

    def _behind_a_long_prompt(self) -> list[Request]:
        """The other long ones, and those that would compute the same prefix beside it."""
        left = ((each, each.num_computed_tokens) for each in self.running)
        first = next(((r, at) for r, at in left if r.num_tokens - at > self._chunk), None)
        held, probes = [], _MOST_PROBED
        for request in self.waiting if self.policy is SchedulingPolicy.FCFS else ():
            if request.num_tokens <= self._chunk or request.status not in _READY:
                continue
            probes -= 1
            cached = self.kv_cache_manager.get_num_cached_tokens(request) if probes > 0 else 0
            is_long = request.num_tokens - cached > self._chunk
            if first and (is_long or self._goes_on_alike(request, *first)):
                held.append(request)
            elif is_long:
                first = request, cached
        return held

    def _goes_on_alike(self, request: Request, other: Request, position: int) -> bool:
        block = position // self.hash_block_size
        own = request.block_hashes[block : block + 1]
        return bool(own) and own == other.block_hashes[block : block + 1]


class SharingSlots(Scheduler):
    """A call's choices and prompts beyond half of the slots are extras, which yield to others."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._members: LRUCache[str, int] = LRUCache(1024)
        self._backlog: deque[Request] = deque()
        self._extras: list[Request] = []

    def add_request(self, request: Request) -> None:
        is_new = request.request_id not in self.requests
        super().add_request(request)
        # With priorities or a connector, the order is not Cairn's to change.
        is_plain = self.policy is SchedulingPolicy.FCFS and self.connector is None
        if is_new and is_plain and (found := _OF_A_CALL.fullmatch(request.request_id)):
            call = found[1] or found[2]
            self._members[call] = self._members.get(call, 0) + 1
            if self._members[call] > max(1, self.max_num_running_reqs // 2):
                self.waiting.remove_request(request)
                self._backlog.append(request)
                self._let_extras_in()

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        if self._backlog or self._extras:
            self._let_extras_in()
            surplus = min(-self._free_slots(), len(self._extras) - self._share_of_extras())
            for _ in range(surplus):
                self._put_back(self._extras.pop())
        return super().schedule(*arguments, **options)

    def get_num_unfinished_requests(self) -> int:
        self._let_extras_in()  # Or an engine could take itself for idle.
        return super().get_num_unfinished_requests()

    def get_request_counts(self) -> tuple[int, int]:
        running, waiting = super().get_request_counts()
        return running, waiting + len(self._backlog)

    def _free_slots(self) -> int:
        return self.max_num_running_reqs - len(self.running) - len(self.waiting)

    def _share_of_extras(self) -> int:
        """They keep this many slots however busy the engine is, so that their call ends."""
        return max(1, self.max_num_running_reqs // 4)

    def _let_extras_in(self) -> None:
        extras = self._extras = [each for each in self._extras if not each.is_finished()]
        while self._backlog and (self._free_slots() > 0 or len(extras) < self._share_of_extras()):
            if not (request := self._backlog.popleft()).is_finished():
                self.waiting.add_request(request)
                extras.append(request)

    def _put_back(self, request: Request) -> None:
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic())
        self.waiting.remove_request(request)
        self._backlog.appendleft(request)
