"""Having the scheduler end no step inside a span."""

import logging
from typing import Any

from vllm_cairn import StartupError

_log = logging.getLogger("vllm.cairn.variants")


def spans_whole_prompts(model: Any) -> bool:
    """Whether the text beside an image belongs to its span. vLLM's own runners leave it out."""
    key = getattr(model.hf_text_config, "use_bidirectional_attention", None)
    return bool(model.is_mm_prefix_lm and key is True)


def keep_spans_whole(config: Any) -> None:
    scheduler, cache = config.scheduler_config, config.cache_config
    if not spans_whole_prompts(config.model_config):
        scheduler.disable_chunked_mm_input = True
        if config.num_prefill_lookahead_tokens > 1:
            raise StartupError(
                "The draft reads several tokens ahead, for which a step may end inside an image, "
                "and the model lets an image's tokens see each other.",
                "Start with one speculative token, or with --language-model-only.",
            )
        return
    if scheduler.enable_chunked_prefill or cache.enable_prefix_caching:
        _log.info("A prompt's tokens all see each other, so it has no chunks and no prefix hits.")
    scheduler.enable_chunked_prefill = cache.enable_prefix_caching = False
    scheduler.long_prefill_token_threshold = 0
