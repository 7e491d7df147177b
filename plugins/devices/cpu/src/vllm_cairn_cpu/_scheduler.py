"""Keeping a long prompt from stalling the other requests."""

from typing import Any

from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_cairn_cpu._device import CpuDevice

_MOST_PROBED = 64
_READY = RequestStatus.WAITING, RequestStatus.PREEMPTED


class SharingSteps(Scheduler):
    """Long prompts go one at a time, and short requests go beside them."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._budget, config = self.max_num_scheduled_tokens, self.scheduler_config
        is_default = config.long_prefill_token_threshold == CpuDevice.prompt_chunk
        cuts = is_default and config.enable_chunked_prefill  # Or a long prompt would never fit.
        self._chunk = config.long_prefill_token_threshold if cuts else 0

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
