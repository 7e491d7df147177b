"""Cairn's part in building vLLM's configuration."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, cast

from vllm_cairn._adapter import features, layouts
from vllm_cairn._compose import composition
from vllm_cairn._compose.options import read_options
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.hookspecs import DeviceOffer
from vllm_cairn.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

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
    given = {
        k: v
        for k, v in cast(dict[str, object], config.additional_config).items()
        if k not in _VLLM_KEYS
    }
    return Settings(config, read_options(composition.current(), given))


def apply_defaults(config: VllmConfig) -> None:
    """Refuse what cannot work, and let the plugins choose defaults before vLLM does."""
    from vllm.config import CUDAGraphMode

    from vllm_cairn._adapter import speculation

    # vLLM asks again once the engine is built, when a default would undo what the caches settled.
    if config.cache_config.num_gpu_blocks is not None:
        return
    composed = composition.current()
    if not isinstance(config.additional_config, dict):
        raise StartupError("--additional-config is not a JSON object.", 'Write {"key": value}.')
    if config.speculative_config:
        speculation.review(config)
    features.refuse_absent(config, composed.features())
    _choose_scheduler(config)
    settings = settings_of(config)
    if (method := config.model_config.quantization) and method not in composed.quantizations():
        raise StartupError(
            f"The model is quantized by '{method}', which no plugin in use provides.",
            "Serve a float checkpoint without --quantization, or install a plugin that does.",
        )
    layouts.refuse_misfit(config.model_config, config.parallel_config)
    if config.parallel_config.use_ray and not device_class().ray_resource:
        raise StartupError(
            f"Ray has no resource for the device '{device_offer().name}'.",
            "Start without Ray. For several hosts, use --nnodes.",
        )
    list(composed.call("cairn_configure", settings=settings, device_class=device_class()))
    if config.compilation_config.cudagraph_mode is None:
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = device_class().block_size
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "vllm_cairn._adapter.worker.CairnWorker"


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
