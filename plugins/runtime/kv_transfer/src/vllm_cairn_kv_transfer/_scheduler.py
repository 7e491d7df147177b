"""The scheduler's part when a KV connector fails for a request."""

import logging
import time
from collections import deque
from functools import cache
from typing import Any
from weakref import WeakSet

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_cairn_kv_transfer._background import LOADS_IN_DOUBT
from vllm_cairn_kv_transfer.connectors import RequestRefused

_log = logging.getLogger("vllm.cairn.kv_transfer")

# A load that was given up may still write to its blocks, so no request gets them for this long.
_QUARANTINE_SECONDS = 60


class RecoveringLoads(Scheduler):
    failures: dict[str, str]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._doubtful: set[str] = set()
        self._quarantine: deque[tuple[float, list[Any]]] = deque()
        self._faults = _Faults(self.failures)
        if self.connector is not None:
            self.connector.__class__ = _guarded(type(self.connector))
            vars(self.connector)["cairn_faults"] = self._faults

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        while self._quarantine and self._quarantine[0][0] < time.monotonic():
            self.kv_cache_manager.block_pool.free_blocks(self._quarantine.popleft()[1])
        output: Any = super().schedule(*arguments, **options)
        if self.connector is not None:
            output.loading = self._loading() - self._faults.never_begun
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
        holds = self.kv_cache_manager.get_block_ids
        loading = self._loading() if invalid else ()
        losers = {name for name in loading if any(map(invalid.intersection, holds(name)))}
        failed = (self.requests.get(name) for name in losers | report.failed_recving)
        self._faults.local.update(each for each in failed if each is not None)
        if len(self.kv_cache_config.kv_cache_groups) > 1:  # vLLM would raise.
            report.failed_recving, invalid = report.failed_recving | losers, set()
        report.invalid_block_ids = invalid
        self._recompute(report.failed_recving & self._doubtful)
        report.failed_recving = report.failed_recving - self._doubtful
        # The scheduler frees their blocks when it hears that their loads are over.
        over, self._faults.never_begun = self._faults.never_begun, set()
        if over := over & self._kv_transfer_req_ids:
            report.finished_recving = (report.finished_recving or set()) | over
        self._doubtful -= report.finished_recving or set()

    def _recompute(self, names: set[str]) -> None:
        """Whatever the policy for lost transfers, since another request may have been at fault."""
        for name in names:
            groups = self.kv_cache_manager.get_blocks(name).blocks
            blocks = [b for group in groups for b in group if not (b.is_null or b.block_hash)]
            self.kv_cache_manager.block_pool.touch(blocks)
            self._quarantine.append((time.monotonic() + _QUARANTINE_SECONDS, blocks))
        policy, self.recompute_kv_load_failures = self.recompute_kv_load_failures, True
        self._handle_failed_recving(names)
        self.recompute_kv_load_failures = policy


class _Faults:
    def __init__(self, refused: dict[str, str]) -> None:
        self.refused = refused
        self.never_begun: set[str] = set()
        self.local: WeakSet[Request] = WeakSet()
        """Those that take nothing from the connector. vLLM 0.35 would try a failed load again."""

    def refuse(self, request: Request, error: Exception) -> None:
        _log.debug("The connector failed.", exc_info=error)
        self.local.add(request)
        request.kv_transfer_params = None
        reason = f"{error!r}. Pass kv_transfer_params on as the other server gave them."
        self.refused[request.request_id] = "The KV connector cannot take this request: " + (
            str(error) if isinstance(error, RequestRefused) else reason
        )


@cache
def _guarded(connector: type) -> type:
    """A subclass in which an exception for one request ends only that."""

    class Guarded(connector):  # type: ignore[misc]
        cairn_faults: _Faults

        def on_new_request(self, request: Request) -> None:
            try:
                super().on_new_request(request)
            except Exception as error:
                self.cairn_faults.refuse(request, error)

        def get_num_new_matched_tokens(self, request: Request, *arguments: Any) -> Any:
            try:
                if request not in self.cairn_faults.local:
                    return super().get_num_new_matched_tokens(request, *arguments)
            except Exception as error:
                self.cairn_faults.refuse(request, error)
            return 0, False

        def update_state_after_alloc(self, request: Request, *arguments: Any) -> None:
            try:
                super().update_state_after_alloc(request, *arguments)
            except Exception as error:
                self.cairn_faults.refuse(request, error)
                self.cairn_faults.never_begun.add(request.request_id)

    def freeing(name: str) -> Any:
        def finished(self: Any, request: Request, *arguments: Any) -> Any:
            try:
                return getattr(connector, name)(self, request, *arguments)
            except Exception:
                _log.exception("The connector failed at the end of %s.", request.request_id)
                return False, None

        return finished

    endings = "request_finished", "request_finished_all_groups"
    own = {name: freeing(name) for name in endings if hasattr(connector, name)}
    return type(connector)(connector.__name__, (Guarded,), own)
