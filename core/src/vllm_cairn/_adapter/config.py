"""Cairn's part in building vLLM's configuration."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from vllm_cairn._adapter import damage, features, layouts, loopback
from vllm_cairn._compose import composition
from vllm_cairn._compose.options import read_options, review_options
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.hookspecs import DeviceOffer
from vllm_cairn.settings import Settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# vLLM itself writes these into additional_config.
_VLLM_KEYS = {"gdn_prefill_backend", "kda_prefill_backend", "kda_decode_backend"}

_SCHEDULERS = "vllm_cairn._adapter.scheduler."


def device_offer() -> DeviceOffer:
    return composition.current().device(os.environ.get("CAIRN_DEVICE", ""))


def device_class() -> type[Device]:
    offer = device_offer()
    try:
        return offer.load()
    except ImportError as error:
        raise StartupError(
            f"The device '{offer.name}' failed to import: {error}.",
            "Repair its package, or choose another device with CAIRN_DEVICE.",
        ) from error


def check_installation() -> None:
    """Raise what is wrong with the plugins themselves, whatever the model and the flags."""
    composed = composition.current()
    device_class()
    composed.features()
    composed.quantizations()
    composed.drafters()
    composed.roles("cairn_models", "model '{}'")


def settings_of(config: VllmConfig) -> Settings:
    return Settings(config, read_options(composition.current(), _own_keys(config)))


def _own_keys(config: VllmConfig) -> dict[str, object]:
    given = cast(dict[str, object], config.additional_config)
    return {key: value for key, value in given.items() if key not in _VLLM_KEYS}


def apply_defaults(config: VllmConfig) -> None:
    """Refuse what cannot work, and let the plugins choose defaults before vLLM does."""
    from vllm.config import CUDAGraphMode

    # vLLM asks again for a model's parts, and once the engine is built. A default would then undo
    # what has been settled.
    if config.cache_config.num_gpu_blocks is not None or config.model_config.is_submodel_config:
        return
    faults: list[StartupError] = []
    with _unset_as_none(config.compilation_config):
        for review in _reviews(config, faults):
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

    loopback.confine_engines(Settings(config, {}))
    device, scheduler = device_class(), config.scheduler_config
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


def _reviews(config: VllmConfig, faults: list[StartupError]) -> Iterator[Callable[[], object]]:
    """Each may change `config` or raise a `StartupError`. All run, so that one message has all."""
    from vllm_cairn._adapter import speculation

    composed = composition.current()
    if not isinstance(config.additional_config, dict):
        raise StartupError("--additional-config is not a JSON object.", 'Write {"key": value}.')
    yield lambda: damage.review(config.model_config)
    if config.speculative_config:
        yield lambda: speculation.review(config)
        yield lambda: damage.review(cast(Any, config.speculative_config).draft_model_config)
    yield lambda: StartupError.raise_all(features.absent(config, composed.features()))
    yield lambda: _choose_scheduler(config)
    yield lambda: _review_quantization(config.model_config)
    yield lambda: layouts.refuse_misfit(config.model_config, config.parallel_config)
    if config.parallel_config.use_ray and not device_class().ray_resource:
        cause = f"Ray has no resource for the device '{device_offer().name}'."
        faults.append(StartupError(cause, "Start without Ray. For several hosts, use --nnodes."))
    options, wrong = review_options(composed, _own_keys(config))
    faults += wrong
    site = {"settings": Settings(config, options), "device_class": device_class()}
    yield from (review for _, review in composed.implementations("cairn_configure", **site))


def _review_quantization(model: ModelConfig) -> None:
    method, provided = model.quantization, composition.current().quantizations()
    if not method or method in provided:
        return
    if method in ("ascend", "compressed-tensors", "w8a8"):
        remedy = composition.how_to_get("vllm-cairn-w8a8")
    elif model.model_arch_config.quantization_config:
        remedy = "Serve a checkpoint in floats or in W8A8."
    else:
        remedy = "Start without --quantization."
    cause = f"The model is quantized by '{method}', which no plugin in use provides."
    raise StartupError(cause, remedy)


def _choose_scheduler(config: VllmConfig) -> None:
    scheduler = config.scheduler_config
    name = "AsyncCairnScheduler" if scheduler.async_scheduling else "CairnScheduler"
    piped_drafts = config.speculative_config and config.parallel_config.pipeline_parallel_size > 1
    if piped_drafts and not scheduler.async_scheduling:
        name = "PatientScheduler"
    if scheduler.scheduler_cls is None:
        scheduler.scheduler_cls = _SCHEDULERS + name
        return
    from vllm_cairn._adapter.scheduler import around

    scheduler.scheduler_cls = around(scheduler.scheduler_cls, name)


# vLLM warns of any scheduler but its own, and users can do nothing about this one.
logging.getLogger("vllm.config.scheduler").addFilter(lambda r: _SCHEDULERS not in r.getMessage())
