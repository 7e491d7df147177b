"""Refusing a sleep before vLLM has given anything up for it.

vLLM's engine aborts the open requests and pauses its scheduler, and only then asks the workers to
sleep. It undoes nothing if they refuse, and tells the scheduler no reason for a pause. So the
scheduler looks at who is calling.
"""

import inspect
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

_MOST_CALLS_BETWEEN = 8


class CheckingSleep(Scheduler):
    def finish_requests(self, request_ids: Any, *arguments: Any, **options: Any) -> Any:
        if request_ids is None:
            _ask_the_workers()
        return super().finish_requests(request_ids, *arguments, **options)

    def set_pause_state(self, pause_state: PauseState) -> None:
        _ask_the_workers()
        super().set_pause_state(pause_state)


def _ask_the_workers() -> None:
    """Within `EngineCore.sleep`, raise what the workers would refuse it with."""
    frame = inspect.currentframe()
    for _ in range(_MOST_CALLS_BETWEEN):
        if (frame := frame and frame.f_back) and frame.f_code is EngineCore.sleep.__code__:
            if (level := frame.f_locals["level"]) > 0:
                frame.f_locals["self"].collective_rpc("check_sleep", args=(level,))
            return
