"""Keeping one call's choices and prompts from taking every slot."""

import re
import time
from collections import deque
from typing import Any

from cachetools import LRUCache
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

# How vLLM names the prompts of one HTTP call, and the `n` choices of a prompt.
_OF_A_CALL = re.compile(r"(?:\d+_)?((?:chat)?cmpl-.+?)[-_]\d+(?:-\w{8})?|\d+_(.+)")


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
