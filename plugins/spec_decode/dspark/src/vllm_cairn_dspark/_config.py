"""A draft's config.json, in the formats of z-lab, DeepSpec, speculators, Kimi and DeepSeek."""

from __future__ import annotations

from typing import Any

from vllm.config import VllmConfig
from vllm.transformers_utils.repo_utils import file_or_path_exists

from vllm_cairn import StartupError
from vllm_cairn_verify.drafts import tapped_layers

_UNSUPPORTED_KEYS = "attention_sink_bias", "add_swa_attention_sink_bias", "attention_value_scale"


class DraftConfig:
    """vLLM's configuration object, with the keys under `dflash_config` at the top."""

    def __init__(self, engine: VllmConfig) -> None:
        spec: Any = engine.speculative_config
        draft = spec.draft_model_config
        self._config = draft.hf_config
        self._nested = getattr(self._config, "dflash_config", None) or _deepseek_keys(self._config)
        self.is_latent = self.get("kv_lora_rank") is not None
        self.target_width: int = spec.target_model_config.get_hidden_size()
        self.from_anchor = bool(self.get("sample_from_anchor", spec.method == "dspark"))
        """Whether the newest token's place predicts the first draft, and not the first mask's."""
        self.block: int = spec.num_speculative_tokens + (not self.from_anchor)
        self.taps = len(tapped_layers(self._config))

        unsupported = [key for key in _UNSUPPORTED_KEYS if self.get(key)]
        if self.get("markov_head_type", "vanilla") != "vanilla":
            unsupported.append(f"a {self.markov_head_type} Markov head")
        if self.hidden_act != "silu":
            unsupported.append(self.hidden_act)
        if file_or_path_exists(draft.model, "mask_embedding.pt", draft.revision):
            unsupported.append("mask_embedding.pt")
        if unsupported:
            raise StartupError(
                f"{draft.model} uses {unsupported[0]}, which vllm-cairn-dspark does not implement.",
                "Use another draft.",
            )
        if self.get("mask_token_id") not in range(self.vocab_size):
            raise StartupError(
                f"The mask_token_id of {draft.model} is {self.get('mask_token_id')}.",
                f"Set it in its config.json: the token below {self.vocab_size} that it trained on.",
            )

    def get(self, name: str, default: Any = None) -> Any:
        value = self._nested.get(name, getattr(self._config, name, None))
        return default if value is None else value

    def __getattr__(self, name: str) -> Any:
        return self._nested[name] if name in self._nested else getattr(self._config, name)

    def visibility(self, layer: int) -> tuple[bool, int | None]:
        """Whether a layer is causal within the block, and its window up to the block's end."""
        kinds = self.get("layer_types", [])
        slides = self.get("use_swa", False)
        if "sliding_attention" in kinds:
            slides = kinds[layer] == "sliding_attention"
        causal = self.get("causal", slides)
        if self._config.model_type == "speculators":  # It means that key for sliding layers only.
            causal = causal and slides
        causal = bool(self.get("is_causal", causal))
        if not slides:
            return causal, None
        window = self.get("swa_window_size") or self.sliding_window
        return causal, window + (1 if causal else self.block)


def _deepseek_keys(config: Any) -> dict[str, Any]:
    if not hasattr(config, "dspark_noise_token_id"):
        return {}
    return {
        "mask_token_id": config.dspark_noise_token_id,
        "confidence_head_with_markov": True,
    }
