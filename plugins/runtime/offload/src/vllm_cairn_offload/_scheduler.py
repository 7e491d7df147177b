"""The scheduler's part: a tier is only a cache, so its faults must not reach a request."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_cairn_offload.tiers import TierConnector


class Tiered(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        connectors = getattr(self.connector, "sub_connectors", [self.connector])
        self._tiers = [each for each in connectors if isinstance(each, TierConnector)]

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        for tier in self._tiers:  # A request that a connector has refused may run for one step.
            tier.on_new_request(self.requests.get(request.request_id, request))

    def _handle_failed_recving(self, failed_req_ids: set[str]) -> set[str]:
        """Whatever `kv_load_failure_policy` says, which is for the other connectors' loads."""
        ours = {name for tier in self._tiers for name in failed_req_ids & tier.loading}
        policy, self.recompute_kv_load_failures = self.recompute_kv_load_failures, True
        super()._handle_failed_recving(ours)
        self.recompute_kv_load_failures = policy
        failed: set[str] = super()._handle_failed_recving(failed_req_ids - ours)
        return failed
