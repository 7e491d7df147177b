"""What vLLM's Transformers backend would get wrong."""

from typing import Any

from vllm_cairn.errors import StartupError

_TIED = "tie_word_embeddings"
_BACKENDS_LAYERS = {"attention", "full_attention", "sliding_attention"}


def settle_tying(model: Any) -> None:
    """The backend ties the head if either configuration says so, and vLLM asks only the outer."""
    if model.using_transformers_backend() and getattr(model.hf_text_config, _TIED, False):
        setattr(model.hf_config, _TIED, True)
        model.maybe_untie_word_embeddings()


def review(model: Any) -> None:
    kinds = getattr(model.hf_text_config, "layer_types", None) or ()
    # The backend would run them on a step's tokens as one prompt, and without their caches.
    lacking = [f"layers of the type {kind}" for kind in sorted({*kinds} - _BACKENDS_LAYERS)]
    if model.uses_mrope and model.mrope_num_dims != 3:
        lacking.append(f"positions of {model.mrope_num_dims} dimensions")
    if lacking and model.using_transformers_backend():
        raise StartupError(
            f"vLLM's Transformers backend has no {' or '.join(lacking)}.",
            "Start without --model-impl transformers."
            if model.model_impl == "transformers"
            else "Serve another model.",
        )
