"""A decoder that must preempt a request gives it back to the proxy."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import RequestStatus


class HandingBack(Scheduler):
    """Computing it anew here would hold up every other request's decoding."""

    endings: list[tuple[int, EngineCoreOutput]]

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        output = super().schedule(*arguments, **options)
        for request in filter(None, map(self.requests.get, output.preempted_req_ids or ())):
            has_proxy = (request.kv_transfer_params or {}).get("do_remote_prefill")
            if has_proxy and request.status == RequestStatus.PREEMPTED:
                self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
                ending = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ABORT)
                ending.stop_reason = "recomputed"  # What vllm-ascend's proxies look for.
                self.endings.append((request.client_index, ending))
        return output
