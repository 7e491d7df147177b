"""The device's keys in `--additional-config`, and the variables that stand for them."""

import logging
import os
from typing import Any, Literal

import attrs
from attrs import validators

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.cpu")


@attrs.frozen
class CpuOptions:
    cpu_threads: int | None = attrs.field(
        default=None, validator=validators.optional([validators.ge(1), validators.le(1024)])
    )
    cpu_isa: Literal["avx512", "avx2", "i8mm", "dotprod", "portable"] | None = None
    cpu_engines: int = attrs.field(default=1, validator=validators.ge(1))


def adopt_variables(settings: Settings) -> None:
    """Honour what vLLM's own CPU backend reads, and the number of engines on this host."""
    from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

    config: Any = settings.vllm_config
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit() and int(threads) > 0 and OMP_NUM_THREADS_SET_BY_VLLM not in os.environ:
        config.additional_config = {"cpu_threads": int(threads), **config.additional_config}

    # The engines of a dense model are later told that they are alone.
    if (engines := config.parallel_config.data_parallel_size_local) > 1:
        config.additional_config = {"cpu_engines": engines, **config.additional_config}

    if space := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        if not space.isdecimal():  # vLLM reads it too, as an integer.
            raise StartupError(f"VLLM_CPU_KVCACHE_SPACE is '{space}'.", "Give whole GiB.")
        cache = config.cache_config
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or int(space) << 30 or None

    if "VLLM_CPU_OMP_THREADS_BIND" in os.environ:
        _log.warning("VLLM_CPU_OMP_THREADS_BIND has no effect: choose cores with taskset instead.")


def warn_of_unused(settings: Settings) -> None:
    config: Any = settings.vllm_config
    for key in sorted(attrs.fields_dict(CpuOptions).keys() & config.additional_config):
        _log.warning("%s has no effect: the device is not the CPU.", key)
