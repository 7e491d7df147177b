"""Making sure that the layers have their windows where the model's `layer_types` puts them.

Some of vLLM's classes go by a rule of their own, which holds for the published checkpoints.
"""

from typing import Any

from vllm_cairn._adapter.attention import CairnImpl
from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings


def require_declared_windows(model: Any, settings: Settings) -> None:
    """Widths are not compared, since the libraries count a window's tokens differently."""
    if settings.is_draft:  # Its layers are numbered in many ways, and cannot change the text.
        return
    config, length = settings.vllm_config.model_config, settings.max_length
    kinds = dict(enumerate(getattr(config.hf_text_config, "layer_types", None) or ()))
    widths = {
        "full_attention": length,
        "sliding_attention": config.get_sliding_window(),
        "chunked_attention": getattr(config.hf_text_config, "attention_chunk_size", None),
    }
    towers = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
    for name, layer in model.named_modules():
        if name.startswith(towers) or not isinstance(getattr(layer, "impl", None), CairnImpl):
            continue
        numbers = [int(part) for part in layer.layer_name.split(".") if part.isdigit()]
        kind = kinds.get(numbers[0], "") if len(numbers) == 1 else ""
        if not (declared := widths.get(kind)):
            continue
        own = layer.sliding_window or getattr(layer, "attention_chunk_size", None)
        is_misplaced = bool(own) == (kind == "full_attention")
        if is_misplaced and (width := own or declared) < length:
            raise StartupError(
                f"By the model's layer_types, layer {numbers[0]} has {kind}, but vLLM's class "
                f"gives it {f'a window of {own:,} tokens' if own else 'no window'}.",
                f"Give --max-model-len {width} or less, or correct layer_types if that is wrong.",
            )
