"""Making sure that no position of the context lies beyond a table of the model's.

vLLM lets `--max-model-len` exceed them, and a kernel would read their last row, or past it.
"""

from typing import Any

from torch import nn
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings

# Some learned tables have rows for padding before those of the positions.
_MOST_RESERVED = 2


def cover_context(model: Any, settings: Settings) -> None:
    """Lengthen the rotary tables that can be, and refuse a context beyond any other table."""
    config, length = settings.vllm_config.model_config, settings.max_length
    trained, key = config.model_arch_config.derived_max_model_len_and_key
    # A tower's tables are for patches.
    text = model.get_language_model() if hasattr(model, "get_language_model") else model
    for layer in text.modules():
        rows = length
        if isinstance(layer, RotaryEmbeddingBase) and hasattr(layer, "cos_sin_cache"):
            rows = _lengthen(layer, length)
        elif isinstance(layer, nn.Embedding | VocabParallelEmbedding):
            own = getattr(layer, "org_vocab_size", layer.num_embeddings)
            if own != config.get_vocab_size() and 0 <= own - trained <= _MOST_RESERVED:
                rows = int(trained)
        if rows < length:
            raise StartupError(
                f"The context has {length:,} tokens, but by the {key} of its config.json the "
                f"{'draft' if settings.is_draft else 'model'} has only {rows:,} positions.",
                f"Give --max-model-len {rows} or less.",
            )


def _lengthen(layer: Any, length: int) -> int:
    """The rows that its table then has."""
    table = layer.cos_sin_cache
    if len(table) >= length:
        return len(table)
    # A scaled table's angles follow from its length, so a longer one would differ everywhere.
    if type(layer)._compute_cos_sin_cache is RotaryEmbeddingBase._compute_cos_sin_cache:
        layer.max_position_embeddings = length
        with table.device:
            layer.cos_sin_cache = layer._compute_cos_sin_cache().to(table.dtype)
    return len(layer.cos_sin_cache)
