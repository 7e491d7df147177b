"""Keeping one request from stalling the others."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_cairn._adapter.config import device_class


class Fair(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._surplus_waits = False
        self._budget = self._budget_alone = self.max_num_scheduled_tokens
        chunk = self.scheduler_config.long_prefill_token_threshold
        if chunk and self.scheduler_config.enable_chunked_prefill and device_class().prompt_chunk:
            self._budget_alone = min(self._budget, chunk)

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        # vLLM lets a lone prompt fill the steps in flight, for which the next request would wait.
        if self._budget_alone < self._budget:
            alone = sum(self.get_request_counts()) == 1
            self.max_num_scheduled_tokens = self._budget_alone if alone else self._budget
        return super().schedule(*arguments, **options)

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self._is_surplus(request):
            self._surplus_waits = True
        elif self._surplus_waits:
            surplus = list(filter(self._is_surplus, self.waiting))
            self._surplus_waits = bool(surplus)
            self.waiting.remove_requests(surplus)
            for each in surplus:
                self.waiting.add_request(each)

    def _is_surplus(self, request: Request) -> bool:
        """Whether it is one of more choices than a step holds. Those wait behind later requests."""
        choice, _, parent = request.request_id.partition("_")  # As vLLM names the `n` of them.
        is_choice = bool(parent) and choice.isdecimal() and request.status == RequestStatus.WAITING
        return is_choice and int(choice[:9]) >= self.max_num_running_reqs
