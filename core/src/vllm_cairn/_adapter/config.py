"""Cairn's part in building vLLM's configuration."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vllm_cairn import startup
from vllm_cairn._adapter import damage, features, layouts, loopback
from vllm_cairn._compose.composition import CLASS_HOOKS, Composition
from vllm_cairn._compose.options import read_options
from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_log = logging.getLogger("vllm.cairn")
_SCHEDULERS = "vllm_cairn._adapter.scheduler."
_VLLM_SCHEDULERS = "scheduler:Scheduler", "async_scheduler:AsyncScheduler"


def check_installation(plugins: Composition) -> None:
    """Raise what is wrong with the plugins themselves, whatever the model and the flags."""
    startup.device_class(plugins)
    plugins.features()
    plugins.roles("cairn_series", "series '{}'", lambda own: {each.name: each for each in own})
    for hook in CLASS_HOOKS:
        plugins.classes(hook)


def apply_defaults(config: VllmConfig, plugins: Composition) -> None:
    """Refuse what cannot work, and let the plugins choose defaults before vLLM does."""
    from vllm.config import CUDAGraphMode

    # vLLM asks again for a model's parts, and once the engine is built. A default would then undo
    # what has been settled.
    if config.cache_config.num_gpu_blocks is not None or config.model_config.is_submodel_config:
        return
    faults: list[StartupError] = []
    with _unset_as_none(config.compilation_config):
        for review in _reviews(config, plugins, faults):
            try:
                review()
            except StartupError as fault:
                faults.append(fault)
            except Exception:
                if not faults:  # Otherwise it has probably tripped over one of them.
                    raise
        if config.compilation_config.cudagraph_mode is None:
            config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    if faults:
        StartupError.raise_all([*faults, *damage.in_local_weights(config)])

    with _unset_as_none(passes := config.compilation_config.pass_config):
        for name in "fuse_norm_quant", "fuse_act_quant":  # Or vLLM would log that they are on.
            setattr(passes, name, bool(getattr(passes, name)))
    loopback.confine_engines(Settings(config, {}))
    device, scheduler = startup.device_class(plugins), config.scheduler_config
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = device.block_size
    cuts = scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input
    if cuts and 0 < (chunk := device.prompt_chunk or 0) < config.model_config.max_model_len:
        scheduler.long_prefill_token_threshold = scheduler.long_prefill_token_threshold or chunk
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "vllm_cairn._adapter.worker.CairnWorker"


@contextmanager
def _unset_as_none(section: object) -> Iterator[None]:
    """Plugins are promised None for what the user left out. vLLM 0.36 has a mark of its own."""
    fields = vars(section)
    unset = {key: v for key, v in fields.items() if type(v).__name__ == "_RuntimeDefault"}
    fields.update(dict.fromkeys(unset))
    yield
    fields.update({key: mark for key, mark in unset.items() if fields[key] is None})


def _reviews(
    config: VllmConfig, plugins: Composition, faults: list[StartupError]
) -> Iterator[Callable[[], object]]:
    """Each may change `config` or raise a `StartupError`. All run, so that one message has all."""
    from vllm_cairn._adapter import registry, speculation, transformers_backend

    if not isinstance(config.additional_config, dict):
        raise StartupError("--additional-config is not a JSON object.", 'Write {"key": value}.')
    options, wrong = read_options(plugins, config.additional_config)
    settings, device = Settings(config, options, plugins=plugins), startup.device_class(plugins)
    if config.parallel_config.worker_cls == "auto":  # Later, vLLM will have filled much in.
        yield lambda: features.warn_of_unused(settings)
        yield lambda: features.drop_gpu_graph_sizes(config)
    yield lambda: damage.review(config.model_config)
    yield lambda: registry.review(settings)
    yield lambda: transformers_backend.review(config.model_config)
    yield lambda: transformers_backend.settle_tying(config.model_config)
    if config.speculative_config:
        yield lambda: speculation.review(settings)
    yield lambda: StartupError.raise_all([*features.absent(settings), *wrong])
    yield lambda: _name_offloading_connector(config)
    yield lambda: _choose_scheduler(settings, device)
    yield lambda: layouts.refuse_misfit(config.model_config, config.parallel_config)
    if config.parallel_config.use_ray and not device.ray_resource:
        cause = f"Ray has no resource for the device '{startup.device_offer(plugins).name}'."
        faults.append(StartupError(cause, "Start without Ray. For several hosts, use --nnodes."))
    reviews = plugins.implementations("cairn_configure", settings=settings, device_class=device)
    yield from (review for _, review in reviews)
    yield lambda: _hold_whole_prompts(config)  # A plugin may have turned chunks off.
    yield lambda: features.settle_cache_dtype(config)
    yield lambda: _review_quantization(config.model_config, plugins)  # A plugin may have set it.


def _hold_whole_prompts(config: Any) -> None:
    """Without chunked prefill, a prompt that no step can hold would wait for ever."""
    scheduler, model = config.scheduler_config, config.model_config
    if scheduler.enable_chunked_prefill:
        return
    spec = config.speculative_config
    for_drafts = spec.max_num_new_slots_for_drafting if spec else 0
    # vLLM has refused this already if it was the user who turned chunks off.
    if scheduler.max_num_batched_tokens < model.max_model_len:
        scheduler.max_num_batched_tokens = raised = model.max_model_len + for_drafts
        _log.info("--max-num-batched-tokens is raised to %d, to hold any prompt.", raised)
    longest = model.max_model_len - (model.runner_type != "pooling")
    needs = {"max_num_batched_tokens": longest + for_drafts, "max_num_scheduled_tokens": longest}
    for name, needed in needs.items():
        if (getattr(scheduler, name) or needed) < needed:
            raise StartupError(
                f"Chunked prefill is off, and a step cannot hold a prompt of {longest} tokens.",
                f"Raise --{name.replace('_', '-')} to {needed}, or lower --max-model-len.",
            )


def _review_quantization(model: Any, plugins: Composition) -> None:
    method = model.quantization
    if method and method not in plugins.classes("cairn_quantizations"):
        remedy = "Start without --quantization."
        if model.model_arch_config.quantization_config:
            remedy = "Serve a checkpoint in floats, or in a format that a plugin provides."
        cause = f"The model is quantized by '{method}', which no plugin in use provides."
        raise StartupError(cause, plugins.hint("quantizations", method) or remedy)


def _name_offloading_connector(config: Any) -> None:
    """vLLM does this too, but after the plugins' turn, and over any connector that was named."""
    given = config.kv_transfer_config and config.kv_transfer_config.kv_connector
    config._post_init_kv_transfer_config()
    if given and given != config.kv_transfer_config.kv_connector:
        raise StartupError(
            f"--kv-offloading-size would take the place of {given}.",
            "Leave it out, and list OffloadingConnector beside that in a MultiConnector.",
        )


def _choose_scheduler(settings: Settings, device: type) -> None:
    config: Any = settings.vllm_config.scheduler_config
    offers = settings.plugins.offers(
        "cairn_scheduler_mixins", settings=settings, device_class=device
    )
    mixins = [name for _, name in offers]
    if config.scheduler_cls is None or str(config.scheduler_cls).startswith(_SCHEDULERS):
        # By name, so that only the engine's process imports the scheduler.
        base = f"vllm.v1.core.sched.{_VLLM_SCHEDULERS[bool(config.async_scheduling)]}"
        config.scheduler_cls = _SCHEDULERS + "+".join(["", *mixins, base]).replace(".", "/")
        return
    from vllm_cairn._adapter.scheduler import around

    config.scheduler_cls = around(config.scheduler_cls, mixins)


# vLLM warns of any scheduler but its own, and users can do nothing about this one.
logging.getLogger("vllm.config.scheduler").addFilter(lambda r: _SCHEDULERS not in r.getMessage())
# With drafts, it advises steps of a GPU's size, and blames the drafts for any other.
logging.getLogger("vllm.config.vllm").addFilter(
    lambda record: not record.getMessage().startswith("max_num_scheduled_tokens is set to")
)
