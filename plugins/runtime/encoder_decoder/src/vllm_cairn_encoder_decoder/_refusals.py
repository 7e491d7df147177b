"""What cannot go with an encoder."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_cairn import StartupError

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_WHOLE = "each rank reads all of the encoder's output"


def review(settings: Settings) -> Iterator[StartupError]:
    config: Any = settings.vllm_config
    parallel, cache, spec = config.parallel_config, config.cache_config, config.speculative_config
    floats = "auto", str(settings.dtype).removeprefix("torch.")
    obstacles = {
        "--enable-prefix-caching": (
            cache.enable_prefix_caching,
            "what the decoder caches depends on the encoder's input",
        ),
        "--prefill-context-parallel-size": (parallel.prefill_context_parallel_size > 1, _WHOLE),
        "--decode-context-parallel-size": (parallel.decode_context_parallel_size > 1, _WHOLE),
        "--kv-cache-dtype": (cache.cache_dtype not in floats, "cross-attention caches floats"),
        "--kv-transfer-config": (
            config.kv_transfer_config,
            "vLLM's connectors do not carry the encoder's output",
        ),
        "--enable-lora": (config.lora_config, "adapters follow only the decoder's tokens"),
        "--language-model-only": (
            getattr(config.model_config.multimodal_config, "language_model_only", False),
            "the decoder cannot do without the encoder",
        ),
    }
    for flag, (is_given, why) in obstacles.items():
        if is_given:
            cause = f"An encoder-decoder model cannot run with {flag}: {why}."
            yield StartupError(cause, "Start without it.")
    if spec and spec.draft_model_config not in (None, spec.target_model_config):
        yield StartupError(
            "A draft model would not be given the encoder's output.",
            "Choose the speculative method ngram or suffix.",
        )
