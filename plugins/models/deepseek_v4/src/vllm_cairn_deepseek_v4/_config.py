"""What each layer is, from the config.json of DeepSeek or of transformers."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_cairn import StartupError

_SELECTING = "compressed_sparse_attention"


@attrs.frozen
class LayerPlan:
    """By default it attends to its window alone, as a draft's layers do."""

    experts: int
    top_k: int
    compress_ratio: int = 0
    """Tokens to a compressed entry."""
    compresses: bool = False
    """Whether it makes entries. Otherwise it reads the latest that an earlier layer made."""
    selects: bool = False
    """Whether it has an indexer. In V4.1, one without it follows the latest choice."""
    nominates: bool = False
    """Whether its indexer makes the shortlist for the later ones."""
    routes_by_token: bool = False
    block: int = 0
    """The tokens of a draft's block, which all see each other."""


class DeepseekConfig:
    """vLLM's configuration object, with what follows from it."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.is_v41 = config.model_type == "deepseek_v41"
        known = {"hidden_act": "silu", "scoring_func": "sqrtsoftplus", "num_key_value_heads": 1}
        for key, value in (known | {"mlp_bias": False, "tie_word_embeddings": False}).items():
            if self.get(key, value) != value:
                raise _misfit(f"{key} is {self.get(key)!r}, but DeepSeek V4's is {value!r}.")
        self.plain = LayerPlan(config.n_routed_experts, config.num_experts_per_tok)
        plan = self._plan_v41 if self.is_v41 else self._plan_v4
        self.layers = [plan(number) for number in range(config.num_hidden_layers)]
        for number in range(len(self.layers)):
            source = self._latest(number, "compresses")
            if (rate := self.layers[number].compress_ratio) and (
                source is None or source.compress_ratio != rate
            ):
                raise _misfit(f"No layer up to {number} compresses by its ratio of {rate}.")

    def get(self, name: str, default: Any = None) -> Any:
        value = getattr(self._config, name, None)
        return default if value is None else value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def rotary(self, plan: LayerPlan) -> Any:
        """Only layers with entries stretch their angles, and none scales them."""
        given = self.rope_parameters.get("compress", self.rope_parameters)
        rope = {"rope_type": "default", "rope_theta": self.rope_theta}
        if plan.compress_ratio:
            rope["rope_theta"] = self.compress_rope_theta
            if (kind := given.get("rope_type", "default")) not in ("default", "yarn"):
                raise _misfit(f"The rope_type is '{kind}', but DeepSeek V4's is 'yarn'.")
            if kind == "yarn":
                keys = "factor", "original_max_position_embeddings", "beta_fast", "beta_slow"
                rope |= {key: given[key] for key in keys if key in given}
                rope |= {"rope_type": "deepseek_yarn", "mscale": 0, "mscale_all_dim": 0}
        length = self.max_position_embeddings
        return get_rope(self.qk_rope_head_dim, length, False, rope, torch.float32)

    def refuse_cut(self, start: int) -> None:
        """A pipeline stage cannot read what the stages before it cached or selected."""
        legal = [number for number in range(len(self.layers) + 1) if self._stands_alone(number)]
        if start not in legal:
            raise StartupError(
                f"A pipeline stage starts at layer {start}, and would need the entries of the "
                "stage before it.",
                f"Set VLLM_PP_LAYER_PARTITION so that stages start at layers among {legal[:-1]}.",
            )

    def _stands_alone(self, start: int) -> bool:
        later = [plan for plan in self.layers[start:] if plan.compress_ratio]
        return not later or (later[0].compresses and not self._latest(start - 1, "nominates"))

    def _latest(self, number: int, role: str) -> LayerPlan | None:
        return next((p for p in reversed(self.layers[: number + 1]) if getattr(p, role)), None)

    def _plan_v4(self, number: int) -> LayerPlan:
        kind = self.layer_types[number]
        rate = self.compress_rates.get(kind, 0)
        hashed = self.mlp_layer_types[number] == "hash_moe"
        roles = {"compresses": bool(rate), "selects": kind == _SELECTING}
        return attrs.evolve(self.plain, compress_ratio=rate, routes_by_token=hashed, **roles)

    def _plan_v41(self, number: int) -> LayerPlan:
        compresses = number in self.kv_source_layer_ids
        return attrs.evolve(
            self.plain,
            compress_ratio=self.compress_ratios[number],
            compresses=compresses,
            selects=compresses or number in self.index_source_layer_ids,
            nominates=number == self.get("candidate_source_layer_id"),
        )


def _misfit(cause: str) -> StartupError:
    return StartupError(cause, "Check the model's config.json.")
