"""vLLM's executor for a plan: one process for each pipeline stage stands for all its ranks."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.executor.abstract import Executor

from vllm_cairn import StartupError
from vllm_cairn_planner._cards import Kind
from vllm_cairn_planner._forks import Fork, as_refusal
from vllm_cairn_planner._rank import Rank, Report
from vllm_cairn_planner.results import Workload


class Ranks:
    """Each stands for its stage as the last rank of the last engine, which has the most experts."""

    def __init__(self, config: VllmConfig, kind: Kind, scratch: Path, profiles: bool) -> None:
        parallel = config.parallel_config
        engines_here = max(1, parallel.data_parallel_size_local)
        if config.model_config.is_moe:
            parallel.data_parallel_rank = parallel.data_parallel_size - 1
            parallel.data_parallel_index = parallel.data_parallel_rank
        else:
            parallel.reconfigure_for_independent_dp_rank()
        self._alike: int = parallel.world_size // parallel.pipeline_parallel_size
        self._shortfalls: list[int] = []
        self._forks = [
            Fork(
                partial(
                    _serve, partial(Rank, config, kind, scratch, number, engines_here, profiles)
                )
            )
            for number in range(self._alike - 1, parallel.world_size, self._alike)
        ]

    def executor_class(self) -> type[Executor]:
        def collective_rpc(
            _: Executor, method: str, timeout: object = None, args: Any = (), kwargs: Any = None
        ) -> list[Any]:
            answers = self._ask("call", method, args, kwargs or {})
            if method == "determine_available_memory":
                self._shortfalls = self._ask("shortfall")
            return [answer for answer in answers for _ in range(self._alike)]

        members = {
            "_init_executor": lambda _: self._ask("load"),
            "collective_rpc": collective_rpc,
            **dict.fromkeys(("check_health", "shutdown"), lambda _: None),
        }
        return type("PlanExecutor", (Executor,), members)

    def shortfalls(self) -> list[int]:
        """The bytes that each stage lacks for the cache of one request."""
        return self._shortfalls

    def reports(self, workloads: Sequence[Workload]) -> list[Report]:
        return self._ask("report", workloads)

    def close(self) -> None:
        for fork in self._forks:
            fork.close()

    def _ask(self, method: str, *arguments: object) -> list[Any]:
        """The first refusal is raised at once: the other stages may be waiting for that one."""
        waiting, answers = {fork.pipe: fork for fork in self._forks}, {}
        for pipe in waiting:
            pipe.send((method, arguments))
        while waiting:
            ready: Any = wait(list(waiting))[0]
            answers[ready] = waiting.pop(ready).receive()
            if isinstance(answers[ready], StartupError):
                raise answers[ready]
        return [answers[fork.pipe] for fork in self._forks]


def _serve(make: "partial[Rank]", pipe: Connection) -> None:
    rank = make()
    with suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                answer = getattr(rank, method)(*arguments)
            except Exception as error:
                answer = as_refusal(error)
            pipe.send(answer)
