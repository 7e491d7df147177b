"""vLLM's flags for recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_cairn import StartupError

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_BACKEND_KEYS = "gdn_prefill_backend", "kda_prefill_backend", "kda_decode_backend"


def unused_flags(settings: Settings) -> Iterator[StartupError]:
    config: Any = settings.vllm_config
    cache = config.cache_config
    if cache.enable_prefix_caching and cache.mamba_block_size != cache.block_size:
        yield StartupError(
            "--mamba-block-size is given, but a state's block is as long as the attention's.",
            "Give --block-size instead.",
        )
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        yield StartupError(
            "Recurrent states live in vLLM's hybrid cache, which is switched off.",
            "Start without --disable-hybrid-kv-cache-manager.",
        )
    defaults = vars(type(config.mamba_config)())
    chosen = [key for key, value in vars(config.mamba_config).items() if value != defaults[key]]
    chosen += [key for key in _BACKEND_KEYS if config.additional_config.get(key, "auto") != "auto"]
    for key in chosen:
        yield StartupError(
            f"The recurrent layers' setting '{key}' is for vLLM's GPU kernels.",
            "Start without its flag.",
        )
