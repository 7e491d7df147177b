"""The model's sizes and options, from the config.json of Moonshot or of transformers."""

from __future__ import annotations

from typing import Any

import attrs

from vllm_cairn import StartupError

# What transformers writes in place of Moonshot's keys.
_OTHER_NAMES = {
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "num_expert_group": "n_group",
    "moe_renormalize": "norm_topk_prob",
}


@attrs.frozen
class KdaConfig:
    """The defaults are those of transformers' class."""

    num_heads: int = 32
    head_dim: int = 128
    short_conv_kernel_size: int = 4
    use_full_rank_gate: bool = False
    gate_lower_bound: float | None = None


class KimiConfig:
    """vLLM's configuration object under Moonshot's names, and what each layer is."""

    def __init__(self, config: Any) -> None:
        self._config = config
        if config.hidden_act not in ("silu", "situ"):
            raise StartupError(
                f"hidden_act is '{config.hidden_act}', but Kimi's is 'silu' or 'situ'.",
                "Check the model's config.json.",
            )
        layers = range(config.num_hidden_layers)
        if linear := config.linear_attn_config:
            self.kda = KdaConfig(
                **{k: linear[k] for k in attrs.fields_dict(KdaConfig) if k in linear}
            )
            self.recurrent = [layer + 1 in linear["kda_layers"] for layer in layers]
        elif kinds := getattr(config, "layer_types", None):
            self.kda = KdaConfig(
                config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim
            )
            self.recurrent = [kind == "linear_attention" for kind in kinds]
        else:
            self.recurrent = [False for _ in layers]
        if kinds := getattr(config, "mlp_layer_types", None):
            self.sparse = [kind == "sparse" for kind in kinds]
        else:
            first, period = config.first_k_dense_replace, config.moe_layer_freq
            self.sparse = [bool(self.num_experts) and n >= first and not n % period for n in layers]

    def __getattr__(self, name: str) -> Any:
        other = getattr(self._config, _OTHER_NAMES.get(name, name), None)
        return getattr(self._config, name) if other is None else other
