"""The scheduler's part when a KV connector fails to load a cache in the background."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus

from vllm_cairn.ledger import LOADS_IN_DOUBT


class RecoveringLoads(Scheduler):
    _doubtful: frozenset[str] = frozenset()

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        output: Any = super().schedule(*arguments, **options)
        if self.connector is not None:
            output.loading = self._loading()
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if (report := model_runner_output.kv_connector_output) is not None:
            self._review(report)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _loading(self) -> set[str]:
        begun = self._kv_transfer_req_ids.difference(self.deferred_loads)
        status = RequestStatus.WAITING_FOR_REMOTE_KVS
        return {name for name in begun if self.requests[name].status == status}

    def _review(self, report: KVConnectorOutput) -> None:
        invalid = report.invalid_block_ids - {LOADS_IN_DOUBT}
        if invalid != report.invalid_block_ids:
            self._doubtful |= self._loading()
        if invalid and len(self.kv_cache_config.kv_cache_groups) > 1:  # vLLM would raise.
            holds = self.kv_cache_manager.get_block_ids
            losers = {n for n in self._loading() if any(invalid.intersection(g) for g in holds(n))}
            report.failed_recving, invalid = report.failed_recving | losers, set()
        report.invalid_block_ids = invalid
        # Whatever the policy for lost transfers, since another request may have been at fault.
        policy, self.recompute_kv_load_failures = self.recompute_kv_load_failures, True
        self._handle_failed_recving(report.failed_recving & self._doubtful)
        self.recompute_kv_load_failures = policy
        report.failed_recving = report.failed_recving - self._doubtful
        self._doubtful -= report.finished_recving or set()
