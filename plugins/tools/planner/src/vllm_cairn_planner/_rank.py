"""One worker of a plan, in a process of its own."""

import gc
import os
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Lock
from pathlib import Path
from typing import Any

import attrs
import torch
from vllm.config import VllmConfig
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_cairn import StartupError, startup
from vllm_cairn.capture import GraphPool
from vllm_cairn.device import Device
from vllm_cairn.services import Service, Worker
from vllm_cairn_planner import _current, _stand_ins
from vllm_cairn_planner._cards import Kind
from vllm_cairn_planner._choices import Choices
from vllm_cairn_planner._graphs import SparingPool
from vllm_cairn_planner._least import Least
from vllm_cairn_planner._log import Warnings
from vllm_cairn_planner._meter import Meter, Tally
from vllm_cairn_planner._peers import absent_peers
from vllm_cairn_planner._steps import run_workload
from vllm_cairn_planner.results import Memory, Workload


@attrs.frozen
class Report:
    memory: Memory
    excess: int
    """By how many bytes the largest step exceeds the card."""
    kernels: dict[str, list[str]]
    portable: dict[str, str]
    tallies: list[Tally]
    warnings: list[str]


class Rank:
    def __init__(
        self,
        config: VllmConfig,
        kind: Kind,
        scratch: Path,
        number: int,
        engines_here: int,
        profiles: bool,
    ) -> None:
        self._config, self._kind, self._scratch, self._number = config, kind, scratch, number
        self._warnings = Warnings().messages
        self._meter = Meter(kind, Least(config), profiles)
        self._card = kind.open(self._meter, config, engines_here)
        self._wrapper = WorkerWrapperBase(rpc_rank=0, global_rank=number)
        self._budget, self._needed, self._shortfall = 0, 0, 0
        self._cache = 0
        self._activations: int | None = None

    # For the hooks.

    def device_class(self) -> type[Device]:
        offers = startup.compose().offers("cairn_devices")
        base: Any = next(each for _, each in offers if each.name == self._kind.device).load()
        rank, card = self, self._card

        class Planned(base):  # type: ignore[misc]
            """It lets a start go on beyond the card's memory, so that the shortfall is known."""

            def prepare_groups(self) -> None:
                super().prepare_groups()
                card.start(self)

            def cache_budget(self, utilization: Any, needed: int, run: Callable[[], None]) -> int:
                if not rank._needed:
                    run = partial(rank._measure_activations, run)
                    budget = card.adjusted(
                        super().cache_budget(utilization, needed, run), utilization
                    )
                    rank._budget, rank._needed = budget, needed
                return needed if rank._shortfall else rank._budget

            def graph_pool(self) -> GraphPool:
                return SparingPool(super().graph_pool(), rank._meter, lambda: rank._choices.tokens)

            def allocate(self, size: int) -> torch.Tensor:
                try:
                    return super().allocate(size)  # type: ignore[no-any-return]
                except StartupError:
                    return Device.allocate(self, size)

        return Planned

    def watch(self, worker: Worker) -> Service:
        self._worker, self._unloaded = worker, self._tensor_bytes()
        self._choices = Choices(self._meter, self._card.metered)
        return self._choices

    # For the executor.

    def load(self) -> None:
        _current.rank, os.environ["CAIRN_DEVICE"] = self, _current.DEVICE
        _stand_ins.install(self._config.model_config, self._meter.least.note)
        self._config.parallel_config.assigned_physical_gpu_ids = None
        place = {"local_rank": 0, "rank": self._number, "distributed_init_method": ""}
        own = {"is_driver_worker": False, "shared_worker_lock": Lock()}
        self._wrapper.init_worker([{"vllm_config": self._config, **place, **own}])
        parallel, store = self._config.parallel_config, self._scratch / "store"
        with absent_peers(parallel, self._number, store, self._card, self._meter):
            self._wrapper.init_device()
        with _stand_ins.SizesOnTheHost():
            self._wrapper.load_model()
        gc.collect()
        self._weights = self._tensor_bytes() - self._unloaded

    def call(self, method: str, args: Any, kwargs: Any) -> Any:
        before, run = self._tensor_bytes(), getattr(self._wrapper, method)
        try:
            answer = run(*args, **kwargs)
        except StartupError:
            if method != "determine_available_memory" or self._budget >= self._needed:
                raise
            answer = 0
        if method == "determine_available_memory" and self._needed and answer <= 0:
            self._shortfall = self._needed - self._budget
            answer = run()
        if method == "initialize_from_config":
            self._cache = self._tensor_bytes() - before
        return answer

    def shortfall(self) -> int:
        return self._shortfall

    @torch.inference_mode()
    def report(self, workloads: Sequence[Workload]) -> Report:
        worker, card = self._worker, self._card
        used, tensors = card.memory(), self._tensor_bytes()
        if self._activations is None:  # The cache's size was given, so nothing has measured them.
            with self._choices.unnoted():
                self._measure_activations(self._rehearse)
        activations = self._activations or 0
        tallies = [run_workload(worker, each, self._meter) for each in workloads]
        # Loading may end with a rehearsed step, whose inputs stay until the next.
        weights = min(self._weights, tensors - self._cache)
        memory = Memory(
            *(weights, activations, used.graphs, used.buffers),
            *(tensors - weights - self._cache, self._cache, card.size),
        )
        kernels, portable = self._choices.kernels(), self._choices.portable
        excess = used.now + activations - card.size
        return Report(memory, excess, kernels, portable, tallies, self._warnings)

    def _measure_activations(self, run: Callable[[], None]) -> None:
        self._card.reset_peak()
        run()
        used = self._card.memory()
        self._activations = used.peak - used.now

    def _rehearse(self) -> None:
        held = [service.rehearse_largest() for service in self._worker.parts.services]
        self._worker.runner.rehearse_largest()
        del held

    def _tensor_bytes(self) -> int:
        used = self._card.memory()
        return used.now - used.graphs - used.buffers
