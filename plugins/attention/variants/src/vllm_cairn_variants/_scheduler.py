"""Ending a request whose span no step can hold. vLLM's scheduler would wait for ever."""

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
        flag = min(filter(limits.get, limits), key=limits.__getitem__)
        room = limits[flag] - self.num_prefill_lookahead
        uncut = [(item.modality, item.mm_position.length) for item in request.mm_features]
        if not config.enable_chunked_prefill:
            uncut.append(("prompt", request.num_prompt_tokens))
        for what, length in uncut:
            if length > room:
                self.failures[request.request_id] = (
                    f"The {what} has {length} tokens, which must be computed in one step, "
                    f"and the server's {flag} leaves room for {room}. Send a smaller one."
                )
