"""Making sure that no position of the context lies beyond a table of the model's.

vLLM lets `--max-model-len` exceed them, and a kernel would read their last row, or past it.
"""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings

# Some learned tables have rows for padding before those of the positions.
_MOST_RESERVED = 2
_ROUNDING = 0.02


def cover_context(model: Any, settings: Settings) -> None:
    """Lengthen the rotary tables that can be, and refuse a context beyond any other table."""
    config, length = settings.vllm_config.model_config, settings.max_length
    trained, key = config.model_arch_config.derived_max_model_len_and_key
    towers = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
    for name, layer in model.named_modules():
        if f"{name}.".startswith(towers):  # Their tables are for patches.
            continue
        rows = length
        if isinstance(layer, RotaryEmbeddingBase) and hasattr(layer, "cos_sin_cache"):
            rows = _lengthen(layer, length)
        elif hasattr(layer, "long_short_cos_sin_cache"):
            rows = int(layer.max_position_embeddings)
        elif isinstance(layer, nn.Embedding | VocabParallelEmbedding):
            own = getattr(layer, "org_vocab_size", layer.num_embeddings)
            owner, _, last = name.rpartition(".")
            is_by_position = own != config.get_vocab_size() or last == "wpe" or "pos" in last
            if is_by_position and 0 <= own - trained <= _MOST_RESERVED:
                rows = int(trained)
            if (
                last == "position_embeddings"
            ):  # Some encoders' positions follow their padding token.
                padding = getattr(model.get_submodule(owner), "padding_idx", None)
                rows = rows if padding is None else min(rows, own - padding - 1)
        if rows < length:
            raise StartupError(
                f"The context has {length:,} tokens, but by the {key} of its config.json the "
                f"{'draft' if settings.is_draft else 'model'} has only {rows:,} positions.",
                f"Give --max-model-len {rows} or less.",
            )


def _lengthen(layer: Any, length: int) -> int:
    """The rows that its table then has. It stays as it is unless its angles grow evenly."""
    table = layer.cos_sin_cache
    if len(table) < length:
        factor = getattr(layer, "scaling_factor", None) if hasattr(layer, "mscale") else None
        with table.device:
            rates = layer._compute_inv_freq(factor or layer.base)  # YaRN's takes its factor.
            angles = torch.arange(length, dtype=torch.float32)[:, None] * rates
        longer = torch.cat([angles.cos(), angles.sin()], dim=1) * (layer.mscale if factor else 1)
        same_width = longer.shape[1:] == table.shape[1:]
        if same_width and (longer[: len(table)] - table).abs().max() < _ROUNDING:
            layer.cos_sin_cache = torch.cat([table, longer[len(table) :].to(table.dtype)])
    return len(layer.cos_sin_cache)
