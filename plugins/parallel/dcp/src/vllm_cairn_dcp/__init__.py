"""Decode context parallelism."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.device import Device
    from vllm_cairn.settings import Settings


def _is_on(settings: Settings) -> bool:
    return settings.vllm_config.parallel_config.decode_context_parallel_size > 1


@hookimpl
def cairn_features() -> list[str]:
    return ["dcp"]


@hookimpl
def cairn_configure(settings: Settings, device_class: type[Device]) -> None:
    if not _is_on(settings):
        return
    config = settings.vllm_config
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    window, kinds = model.get_sliding_window(), getattr(model.hf_text_config, "layer_types", None)
    obstacles = {
        "has no attention": model.is_attention_free,
        "has sliding windows in all layers": window and "full_attention" not in (kinds or ()),
        "caps its attention scores": getattr(model.hf_text_config, "attn_logit_softcapping", None),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise StartupError(
                f"The model {obstacle}, so its cache cannot be shared out.",
                "The nearest that works is --decode-context-parallel-size 1.",
            )
    has_windows = window or getattr(model.hf_text_config, "attention_chunk_size", None)
    if has_windows and config.scheduler_config.disable_hybrid_kv_cache_manager:
        raise StartupError(
            "Each rank keeps the model's windows whole, which needs vLLM's hybrid cache.",
            "Start with --no-disable-hybrid-kv-cache-manager.",
        )
    if parallel.dcp_kv_cache_interleave_size > 1:  # Its older name.
        parallel.cp_kv_cache_interleave_size = parallel.dcp_kv_cache_interleave_size
    block = cache.block_size if cache.user_specified_block_size else device_class.block_size
    if block % (run := max(1, parallel.cp_kv_cache_interleave_size)):
        sizes = [size for size in range(1, block + 1) if not block % size]
        nearest = min(sizes, key=lambda size: abs(size - run))
        raise StartupError(
            f"A block of {block} tokens is not made of runs of {run}.",
            f"The nearest that works is --cp-kv-cache-interleave-size {nearest}.",
        )


@hookimpl
def cairn_slots(settings: Settings) -> dict[type, type]:
    if not _is_on(settings):
        return {}
    from vllm_cairn.indexes import PageIndex
    from vllm_cairn_dcp._index import ShardedIndex

    return {PageIndex: ShardedIndex}


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_dcp._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_dcp._examples import TRIALS

    return TRIALS
