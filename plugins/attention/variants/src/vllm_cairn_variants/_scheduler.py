"""Ending a request whose image no step can hold. vLLM's scheduler would wait for ever."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class RefusingLongItems(Scheduler):
    failures: dict[str, str]

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        config, spec = self.scheduler_config, self.vllm_config.speculative_config
        for_drafts = spec.max_num_new_slots_for_drafting if spec else 0
        limits = {
            "--max-num-batched-tokens": config.max_num_batched_tokens - for_drafts,
            "--max-num-scheduled-tokens": config.max_num_scheduled_tokens,
            "--long-prefill-token-threshold": config.long_prefill_token_threshold,
        }
        least, flag = min(((n, flag) for flag, n in limits.items() if n), key=lambda each: each[0])
        room = least - self.num_prefill_lookahead
        for item in request.mm_features:
            if (length := item.mm_position.length) > room:
                self.failures[request.request_id] = (
                    f"The {item.modality} has {length} tokens, which must be computed in one step, "
                    f"and the server's {flag} leaves room for {room}. Send a smaller one."
                )
