"""The worker that vLLM's executors drive."""

import gc
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

import importlib_metadata
import numpy as np
import torch
import torch.distributed as dist
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, KVConnectorOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_cairn import startup
from vllm_cairn._adapter import messages, usage
from vllm_cairn._adapter.communicator import join_groups
from vllm_cairn._adapter.profiler import Profiler
from vllm_cairn._adapter.reporting import in_vllms_process, startup_phase
from vllm_cairn._adapter.state import WorkerState
from vllm_cairn._adapter.watchdog import Watchdog
from vllm_cairn._builtin.layers import register_norms
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.errors import StartupError
from vllm_cairn.kernels import kernel_calls, objections

_log = logging.getLogger("vllm.cairn")


def _refused(call: str, what: str, otherwise: str) -> Callable[..., Any]:
    def refuse(worker: "CairnWorker") -> NoReturn:
        remedy = worker._device.settings.plugins.hint("calls", call) or otherwise
        raise RuntimeError(f"No plugin in use provides {what}. {remedy}")

    return lambda worker, *_, **__: worker._answering(refuse)(worker)


def _failing_once(call: Callable[..., Any]) -> Callable[..., Any]:
    """Only the last rank raises: vLLM would take the answers after an error for the next call's."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = fault = None
        try:
            result = call(*args, **kwargs)
        except Exception as error:
            _log.debug("A call failed.", exc_info=True)
            fault = str(error) or repr(error)
        ranks, faults = zip(*from_every_rank((dist.get_rank(), fault)), strict=True)
        if any(faults) and dist.get_rank() == max(ranks):
            raise RuntimeError(next(filter(None, faults)))
        return result

    return wrapped


class CairnWorker(WorkerBase):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        register_norms()  # The base class looks the providers up.
        super().__init__(vllm_config, *args, **kwargs)
        self._failure: Exception | None = None
        self._transfers: KVConnectorOutput | None = None
        self._deferred: messages.DeferredOutput | None = None
        self._beat: Callable[[], None] = lambda: None
        parallel, self._name = self.parallel_config, f"Rank {self.rank}"
        if parallel.data_parallel_size > 1 or parallel.data_parallel_index:
            self._name += f" of engine {parallel.data_parallel_index}"

    # Start-up, in the order of vLLM's calls.

    @startup_phase()
    def init_device(self) -> None:
        if in_vllms_process():  # Or each collection would walk through all that was imported.
            gc.freeze()
        kind = startup.device_class(plugins := startup.compose())
        if kind.torch_type != current_platform.device_type:
            raise StartupError(
                f"vLLM chose its platform before the device '{kind.torch_type}' could be loaded.",
                "Set CAIRN_DEVICE before vLLM is imported.",
            )
        self._device = kind(startup.settings_of(plugins, self.vllm_config), self._place())
        self.device = self._device.torch_device
        self._profiler = Profiler(self._device, self.rank)
        join_groups(self._device.settings, self.rank, self.local_rank, self.distributed_init_method)
        self._device.prepare_groups()
        set_random_seed(self.model_config.seed)

    def _place(self) -> int:
        """Among the host's workers, or its visible cards. Ray and data parallelism assign these."""
        if (assigned := self.parallel_config.assigned_physical_gpu_ids) is None:
            return self.local_rank
        set_assigned_physical_gpu_ids(assigned)
        return current_platform.logical_device_id_to_visible_device_id(self.local_rank)

    @startup_phase()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        state = self._state = WorkerState.approved(self._device)
        vars(self).update({name: self._answering(call) for name, call in state.calls.items()})
        _log.info("%s", usage.summary(state))

    def _answering(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def answer(*args: Any, **kwargs: Any) -> Any:
            self._catch_up()
            return call(*args, **kwargs)

        queued = self.parallel_config.distributed_executor_backend == "mp"
        return _failing_once(call) if queued else answer

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return self._state.caches.describe()

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]  # A contiguous region per layer. The device arranges what is inside.

    @startup_phase()
    def determine_available_memory(self) -> int:
        cache, needed = self.cache_config, self._state.caches.one_context()
        budget: int = cache.kv_cache_memory_bytes or self._device.cache_budget(
            cache.gpu_memory_utilization, needed, self._state.dummy_run
        )
        self._state.drop_caches()
        # vLLM fits a length of -1 to the budget, and a block count overrides the budget.
        fixed = self.model_config.original_max_model_len != -1 and not cache.num_gpu_blocks_override
        if fixed and budget < needed:
            shared = cache.gpu_memory_utilization and not cache.kv_cache_memory_bytes
            raise StartupError(
                f"The KV cache has {max(budget, 0) / 2**20:,.1f} MiB, but one request of "
                f"{self.model_config.max_model_len:,} tokens needs {needed / 2**20:,.1f} MiB.",
                f"Lower --max-model-len, {'raise --gpu-memory-utilization, ' if shared else ''}"
                f"or give --kv-cache-memory-bytes {needed} or more.",
            )
        return self._state.caches.for_the_planner(budget)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    @startup_phase()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self._state.cache_plan = kv_cache_config
        self._state.allocate_caches()
        for service in self._state.services:
            service.start()

    @startup_phase()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        self._state.warm_up()
        if in_vllms_process() or self.parallel_config.use_ray:
            watched, parallel = {self._name: os.getpid()}, self.parallel_config
            parent = multiprocessing.parent_process()
            if self.rank == 0 and parent and parent.name.startswith("EngineCore"):
                watched[f"The process of engine {parallel.data_parallel_index}"] = os.getppid()
            self._beat = Watchdog(watched, envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS).beat
        return CompilationTimes(language_model=0.0, encoder=0.0)  # Cairn compiles nothing.

    def shutdown(self) -> None:
        if not hasattr(self, "_state"):
            return
        self._deferred = None  # Nobody will ask for its tokens.
        self._catch_up()
        for service in self._state.services:
            service.close()

    # Steps.

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        state = self._state
        self._catch_up()
        self._profiler.step()
        with self._stepping():
            schedule = messages.read_schedule(scheduler_output)
            for service in state.services:
                service.preserve(schedule)
            if blocks := scheduler_output.new_block_ids_to_zero:
                state.caches.zero(blocks)
            for copy in scheduler_output.kv_cache_block_copies or ():
                state.caches.copy(copy.src_block_id, copy.dst_block_id)
            self._transfers = state.runner.start(schedule)
        if not schedule.counts:
            return messages.without_tokens(self._transfers)
        # vLLM does not ask a pooling model a second time.
        return self.sample_tokens(None) if self.model_config.runner_type == "pooling" else None

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput:
        finish = partial(self._finish, messages.read_grammars(grammar_output))
        if not self._state.runner.overlaps or self._failure:
            return finish()
        # vLLM now sends the last step's tokens out and schedules the next, beside the forward pass.
        self._deferred = messages.DeferredOutput(finish)
        return self._deferred

    def _catch_up(self) -> None:
        """Do what was put off, before anything that could depend on it or disturb it."""
        if self._deferred:
            self._deferred.finish()
        elif self._state.runner.overlaps:
            self._device.synchronize()

    @torch.inference_mode()
    def _finish(self, grammars: dict[str, np.ndarray]) -> messages.PendingOutput:
        state, self._deferred = self._state, None
        with self._stepping():
            self._catch_up()
            wait = state.runner.finish(grammars)
            self._rest()
            failures = state.ledger.take_failures()
            outdated, state.is_outdated = state.is_outdated, False
            return messages.PendingOutput(wait, failures, self._transfers, outdated)

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds:
        if self._deferred:  # A step that has only started has no drafts to wait for.
            self._catch_up()
        with self._stepping():
            drafts = self._state.runner.drafts()
        return DraftTokenIds(list(drafts), list(drafts.values()))

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        # vLLM parks a step's exception and starts the next step, whose error would hide it.
        if self._failure:
            raise self._failure
        self._beat()
        try:
            yield
        except Exception as error:
            self._failure = error
            if self.parallel_config.world_size == 1:
                raise
            # vLLM hears one rank alone, which would wait for this one. It does notice an exit.
            _log.exception("%s failed in a step.", self._name)
            raise SystemExit(1) from error
        finally:
            self._beat()

    def execute_dummy_batch(self) -> None:
        self._catch_up()  # Not within the step: the watchdog counts starts and ends in turn.
        with self._stepping():
            self._idle()

    @torch.inference_mode()
    def _idle(self) -> None:
        self._catch_up()
        if self._state.has_caches:
            self._state.runner.idle()
            self._rest()

    def _rest(self) -> None:
        for service in () if self._state.runner.in_step else self._state.services:
            service.rest()

    def probe_forward(self) -> str | None:
        try:
            self._idle()
            self._device.synchronize()
        except Exception as error:
            return repr(error)
        return None

    def profile(self, is_start: bool = True, prefix: str | None = None, **limits: Any) -> None:
        self._catch_up()
        if is_start:
            self._profiler.begin(prefix, limits)
        else:
            self._profiler.stop()

    # Queries.

    def cairn_statistics(self) -> dict[str, Any]:
        """For `collective_rpc`: kernel calls by operation, and each stage's counters."""
        self._catch_up()
        return {"kernels": kernel_calls(), **self._counters()}

    def cairn_report(self) -> dict[str, Any]:
        """The fields of a `reports.Report`. It waits for no step."""
        kernels = {"calls": kernel_calls(), "objections": objections()}
        return {"statistics": self._counters(), "versions": self._versions, **kernels}

    @cached_property
    def _versions(self) -> dict[str, str]:
        version = importlib_metadata.version
        basis = {"cairn": version("vllm-cairn"), "vllm": version("vllm")}
        return basis | usage.plugins_in_use(self._state)

    def _counters(self) -> dict[str, float]:
        counters = dict(self._state.runner.statistics())
        for service in self._state.services:
            counters.update(service.statistics())
        for each in self._state.passes:
            prefix = "" if each is self._state.parts.target else "draft_"
            for name, count in (item for s in each.stages for item in s.statistics().items()):
                counters[prefix + name] = counters.get(prefix + name, 0) + count
        return counters

    def get_model(self) -> torch.nn.Module:
        self._catch_up()
        return self._state.parts.target.model.module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return tuple(self._state.runner.tasks())

    def synchronize_device(self) -> None:
        self._catch_up()
        self._device.synchronize()

    # Calls that vLLM makes or offers whatever the flags. A service's answer takes their place.

    def reset_encoder_cache(self) -> None:
        """There is none."""

    def check_sleep(self, level: int) -> None:
        """Raise what `sleep` would be refused with, before vLLM aborts any request for it."""
        if "sleep" not in self._state.calls:
            self.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """vLLM takes a worker that refused `discard` for asleep."""

    sleep = discard = _refused("sleep", "sleep mode", "Stop the engine instead.")
    reload_weights = _refused("reload_weights", "reloading weights", "Start a new engine.")
    reset_weights = update_config = _refused("", "this change to a model", "Start a new engine.")
    save_sharded_state = compute_weight_checksums = checkpoint_prepare = _refused(
        "", "reading the weights back", "Use the checkpoint that was loaded."
    )
