"""The worker that vLLM's executors drive."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import attrs
import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_cairn._adapter import assembly, config, messages
from vllm_cairn._adapter.caches import Caches
from vllm_cairn._adapter.communicator import join_groups
from vllm_cairn._adapter.model import VllmModel, load_module
from vllm_cairn._adapter.profiler import Profiler
from vllm_cairn._adapter.reporting import startup_phase
from vllm_cairn._adapter.workshop import DraftWorkshop
from vllm_cairn._engine.layers import register_norms
from vllm_cairn.drafting import Taps
from vllm_cairn.errors import StartupError
from vllm_cairn.kernels import kernel_calls
from vllm_cairn.ledger import Ledger, Schedule
from vllm_cairn.passes import Pass
from vllm_cairn.runner import RunnerParts

_log = logging.getLogger("vllm.cairn")


def _refused(what: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"No plugin in use provides {what}. {remedy}")

    return refuse


class CairnWorker(WorkerBase):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        register_norms()  # The base class looks the providers up.
        super().__init__(vllm_config, *args, **kwargs)
        self._failure: Exception | None = None
        self._schedule = Schedule({})

    # Start-up, in the order of vLLM's calls.

    @startup_phase()
    def init_device(self) -> None:
        self._device = config.device_class()(config.settings_of(self.vllm_config), self._place())
        self.device = self._device.torch_device
        self._profiler = Profiler(self._device, self.rank)
        assembly.set_up_kernels(self._device)
        join_groups(self.parallel_config, self.rank, self.local_rank, self.distributed_init_method)
        set_random_seed(self.model_config.seed)
        assembly.set_up_slots(self._device, self._device.settings)

    def _place(self) -> int:
        """Among the host's workers, or its visible cards. Ray and data parallelism assign these."""
        if (assigned := self.parallel_config.assigned_physical_gpu_ids) is None:
            return self.local_rank
        set_assigned_physical_gpu_ids(assigned)
        return current_platform.logical_device_id_to_visible_device_id(self.local_rank)

    @startup_phase()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        device, settings = self._device, self._device.settings
        loader = assembly.weight_loader(device, settings)
        module, layers = load_module(
            device, settings, loader, assembly.model_edits(device, settings)
        )
        drafter_class = assembly.drafter_class(settings)
        model = VllmModel(device, module, drafter_class.taps(settings) if drafter_class else Taps())
        ledger, sampler = Ledger(device), assembly.sampler(device)
        target = Pass(device, ledger, model, assembly.stages(device, settings, model))
        parts, draft_layers = RunnerParts(device, ledger, target, sampler), {}
        if drafter_class and model.has_head:
            workshop = DraftWorkshop(device, ledger, sampler, module)
            parts = attrs.evolve(
                parts, drafter=drafter_class(workshop), draft_passes=workshop.passes
            )
            draft_layers = workshop.cached_layers
        self._caches = Caches(device, layers, draft_layers)
        self._runner, self._parts = assembly.runner(parts), parts
        _log.info("%s", assembly.summary(self._runner, parts))

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return self._caches.describe()

    get_kv_cache_spec = get_kv_cache_layer_configs  # Its name in vLLM 0.34.

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]  # A contiguous region per layer. The device arranges what is inside.

    @startup_phase()
    def determine_available_memory(self) -> int:
        cache, needed = self.cache_config, self._caches.one_context()
        budget: int = cache.kv_cache_memory_bytes or self._device.cache_budget(
            cache.gpu_memory_utilization, needed, self._rehearse
        )
        for each in self._parts.target, *self._parts.draft_passes:
            for stage in each.stages:
                stage.reset()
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
        return self._caches.for_the_planner(budget)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    @startup_phase()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self._caches.allocate(kv_cache_config)
        self._hand_indexes_out()

    @startup_phase()
    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        started = time.perf_counter()
        self._runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - started, encoder=0.0)

    def _hand_indexes_out(self) -> None:
        self._parts.target.model.indexes = self._caches.indexes
        for each in self._parts.draft_passes:
            each.model.indexes = self._caches.draft_indexes

    @torch.inference_mode()
    def _rehearse(self) -> None:
        self._caches.allocate_for_padding()
        self._hand_indexes_out()
        self._runner.warm_up()
        self._runner.rehearse_largest()

    # Steps.

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        self._profiler.step()
        if blocks := scheduler_output.new_block_ids_to_zero:
            self._caches.zero(blocks)
        for copy in scheduler_output.kv_cache_block_copies or ():
            self._caches.copy(copy.src_block_id, copy.dst_block_id)
        with self._stepping():
            self._schedule = messages.read_schedule(scheduler_output)
            self._runner.start(self._schedule)
        return None if scheduler_output.num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> messages.PendingOutput:
        with self._stepping():
            most = self._device.settings.max_drafts
            grammars = messages.read_grammars(grammar_output, self._schedule, most)
            return messages.PendingOutput(self._runner.finish(grammars))

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds:
        with self._stepping():
            drafts = self._runner.drafts()
        return DraftTokenIds(list(drafts), list(drafts.values()))

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        # vLLM parks a step's exception and starts the next step, whose error would hide it.
        if self._failure:
            raise self._failure
        try:
            yield
        except Exception as error:
            self._failure = error
            if self.parallel_config.world_size == 1:
                raise
            # vLLM hears one rank alone, which would wait for this one. It does notice an exit.
            _log.exception("Rank %d failed in a step.", self.rank)
            raise SystemExit(1) from error

    def execute_dummy_batch(self) -> None:
        with self._stepping():
            self._idle()

    @torch.inference_mode()
    def _idle(self) -> None:
        self._runner.idle()

    def probe_forward(self) -> str | None:
        try:
            self._idle()
            self._device.synchronize()
        except Exception as error:
            return repr(error)
        return None

    def profile(self, is_start: bool = True, prefix: str | None = None, **limits: Any) -> None:
        if is_start:
            self._profiler.begin(prefix, limits)
        else:
            self._profiler.stop()

    # Queries.

    def cairn_statistics(self) -> dict[str, Any]:
        """For `collective_rpc`: kernel calls by operation, and each stage's counters."""
        counters = dict(self._runner.statistics())
        for each in self._parts.target, *self._parts.draft_passes:
            prefix = "" if each is self._parts.target else "draft_"
            for name, count in (item for s in each.stages for item in s.statistics().items()):
                counters[prefix + name] = counters.get(prefix + name, 0) + count
        return {"kernels": kernel_calls(), **counters}

    def get_model(self) -> torch.nn.Module:
        return self._parts.target.model.module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def synchronize_device(self) -> None:
        self._device.synchronize()

    def reset_encoder_cache(self) -> None:
        """There is none."""

    # Calls that vLLM offers whatever the flags.

    sleep = discard = _refused("sleep mode", "Call wake_up() to resume serving.")
    reload_weights = reset_weights = update_config = _refused(
        "changing the model while serving", "Start a new engine."
    )
    save_sharded_state = compute_weight_checksums = checkpoint_prepare = _refused(
        "reading the weights back", "Use the checkpoint that was loaded."
    )
