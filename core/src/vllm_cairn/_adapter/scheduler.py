"""vLLM's schedulers, with the few things that Cairn needs of them."""

import logging
from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from vllm.outputs import RequestError
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from vllm_cairn._adapter.fairness import SharingSlots
from vllm_cairn._adapter.outdating import Outdating
from vllm_cairn._adapter.sleep_check import CheckingSleep
from vllm_cairn.errors import StartupError

_log = logging.getLogger("vllm.cairn")


class CairnScheduler(CheckingSleep, Outdating, SharingSlots):
    """Ends the requests that a worker failed, for which vLLM's own would lose the whole engine.

    It also tells the workers each request's salt.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.failures: dict[str, str] = {}  # For the plugins' mixins, which are built next.
        self.endings: list[tuple[int, EngineCoreOutput]] = []  # Theirs too, by client.
        self._soiled: tuple[int, ...] = ()
        super().__init__(*arguments, **options)

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        output: Any = super().schedule(*arguments, **options)
        for new in output.scheduled_new_reqs:  # The worker is not told otherwise.
            new.cache_salt = self.requests[new.req_id].cache_salt
        if self._soiled:
            output.new_block_ids_to_zero = [*(output.new_block_ids_to_zero or ()), *self._soiled]
            self._soiled = ()
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        endings, self.endings = self.endings, []
        failures = self.failures | getattr(model_runner_output, "failures", {})
        self.failures.clear()
        for name, reason in failures.items():
            if (request := self.requests.get(name)) is None or request.is_finished():
                continue
            self._disown_blocks(name)
            self.finish_requests(name, RequestStatus.FINISHED_ERROR)
            corrupt = name in (model_runner_output.num_nans_in_logits or ())
            error = RequestError("non_finite_logits" if corrupt else "validation_error", reason)
            ending = EngineCoreOutput(name, [], finish_reason=FinishReason.ERROR, error=error)
            ending.num_nans_in_logits = int(corrupt)
            ending.stop_reason = reason  # `LLM` does not pass the error on.
            _log.warning("Request %s failed: %s", name, reason)
            if request.pooling_params:  # Or the server would look for its text.
                ending.pooling_output = torch.empty(0)
            endings.append((request.client_index, ending))
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client, ending in endings:
            message = outputs.setdefault(client, EngineCoreOutputs())
            message.outputs.append(ending)
            # From vLLM 0.36 on, each output has a run of rows in these. An ending's is empty.
            if (packed := getattr(message, "packed_logprobs", None)) is not None:
                packed.cu_num_generated_tokens.append(len(packed.logprobs))
        return outputs

    def _handle_stopped_request(self, request: Request) -> bool:
        """A state cannot step back to where a session's turn ended, so it is computed anew."""
        may_be_ahead = request.num_in_flight_tokens or self.num_spec_tokens
        is_finished: bool = super()._handle_stopped_request(request)
        if not is_finished and may_be_ahead and self.has_mamba_layers:
            self._free_request_blocks(request)
            request.num_computed_tokens = 0
        return is_finished

    def _disown_blocks(self, name: str) -> None:
        """They may hold NaN, which a kernel that masks a block's tail by adding would let out."""
        blocks = [each for group in self.kv_cache_manager.get_blocks(name).blocks for each in group]
        self.kv_cache_manager.evict_blocks({block.block_id for block in blocks})
        self._soiled += tuple(b.block_id for b in blocks if b.ref_cnt == 1 and not b.is_null)


def around(given: str | type, mixins: Sequence[str]) -> type:
    """A `scheduler_cls` that has Cairn's additions and the `mixins` around the one `given`."""
    try:
        base = resolve_obj_by_qualname(given) if isinstance(given, str) else given
    except (AttributeError, ImportError, ValueError) as error:
        raise StartupError(
            f"--scheduler-cls {given} failed to import: {error}.", "Give it as module.Class."
        ) from error
    if not (isinstance(base, type) and issubclass(base, Scheduler)):
        raise StartupError(
            f"--scheduler-cls {given} is not a subclass of vLLM's Scheduler, so Cairn could not "
            "end a request that fails.",
            "Subclass vllm.v1.core.sched.async_scheduler.AsyncScheduler.",
        )
    # vLLM asks more than once.
    return base if issubclass(base, CairnScheduler) else _mixed(*map(resolve_name, mixins), base)


@cache
def _mixed(*bases: type) -> type:
    name = "".join(f"+{base.__module__}:{base.__qualname__}" for base in bases).replace(".", "/")
    return type(name, (CairnScheduler, *bases), {"__module__": __name__})


def __getattr__(name: str) -> type:
    """Lets vLLM and pickle find a mixed class by its name, in an engine's own process too."""
    if not name.startswith("+"):
        raise AttributeError(name)
    return _mixed(*map(resolve_name, name.replace("/", ".").split("+")[1:]))
