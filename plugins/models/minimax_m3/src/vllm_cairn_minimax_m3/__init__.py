"""MiniMax-M3, with its vision tower and its MTP layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_MODELS = {
    "MiniMaxM3SparseForCausalLM": "_model:MiniMaxForCausalLM",
    "MiniMaxM3VLForCausalLM": "_model:MiniMaxForCausalLM",
    "MiniMaxM3SparseForConditionalGeneration": "_with_media:MiniMaxWithMedia",
    "MiniMaxM3MTP": "_predictor:Predictor",
}


@hookimpl
def cairn_models() -> dict[str, str]:
    return {name: f"vllm_cairn_minimax_m3.{where}" for name, where in _MODELS.items()}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    model = settings.vllm_config.model_config
    text = model.hf_text_config
    if model.architecture not in _MODELS or set(text.layer_types) == {"full_attention"}:
        return
    for key, wanted in ("index_local_blocks", 1), ("index_n_heads", text.num_key_value_heads):
        if getattr(text, key) != wanted:
            raise StartupError(
                f"{key} is {getattr(text, key)}, but vllm-cairn-minimax-m3 implements only "
                f"{wanted}: a selection for each KV head, which always has the token's own block.",
                "Check the model's config.json.",
            )
