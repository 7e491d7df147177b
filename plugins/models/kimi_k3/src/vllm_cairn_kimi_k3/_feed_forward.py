"""The dense MLP, and the mixture of experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_cairn.ops import act_and_mul
from vllm_cairn.parts import Linears, vector
from vllm_cairn_kimi_k3._config import KimiConfig
from vllm_cairn_kimi_k3.ops import grouped_situ, situ
from vllm_cairn_moe.experts import Experts
from vllm_cairn_moe.ops import Routing, start_shared


def _limits(config: KimiConfig) -> tuple[float, float | None] | None:
    """Those of SiTU, if that is the activation."""
    if config.hidden_act == "silu":
        return None
    return config.activation_situ_beta or 1.0, config.activation_situ_linear_beta


def _activation(config: KimiConfig) -> Callable[[Tensor], Tensor]:
    limits = _limits(config)
    return lambda x: situ(x, *limits) if limits else act_and_mul(x, "silu")


class _Experts(Experts):
    limits: tuple[float, float | None] | None = None

    def activate(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self.limits:
            return grouped_situ(rows, *self.limits, counts)
        return super().activate(rows, counts)


class Mlp(nn.Module):
    def __init__(
        self,
        config: KimiConfig,
        engine: VllmConfig,
        prefix: str,
        width: int,
        reduce_results: bool = True,
    ) -> None:
        super().__init__()
        make = Linears(engine, prefix)
        self.gate_up_proj = make.merged("gate_up_proj", config.hidden_size, [width, width])
        self.down_proj = make.row_parallel("down_proj", width, config.hidden_size, reduce_results)
        self._activation = _activation(config)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self._activation(self.gate_up_proj(x)[0]))[0]


class Mixture(nn.Module):
    """In K3 the routed experts work on a narrower latent. The router and shared experts do not."""

    def __init__(self, config: KimiConfig, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.num_experts
        self.gate = ReplicatedLinear(hidden, count, bias=False, params_dtype=torch.float32)
        self.gate.e_score_correction_bias = vector(count)
        self._routing = Routing(
            top_k=config.num_experts_per_token,
            scoring=config.moe_router_activation_func,
            renormalize=config.moe_renormalize and config.num_experts_per_token > 1,
            scale=config.routed_scaling_factor,
            bias=self.gate.get_parameter("e_score_correction_bias").data,
            groups=config.num_expert_group,
            top_groups=config.topk_group,
        )

        self._latent = config.routed_expert_hidden_size
        self.experts = _Experts(
            *(count, self._latent or hidden, inner, _activation(config)),
            *(("w1", "w3", "w2"), engine.quant_config, f"{prefix}.experts"),
        )
        self.experts.limits = _limits(config)
        if self._latent:
            make = Linears(engine, prefix)
            self.routed_expert_down_proj = make.replicated(
                "routed_expert_down_proj", hidden, self._latent
            )
            self.routed_expert_up_proj = make.replicated(
                "routed_expert_up_proj", self._latent, hidden
            )
            normed = config.latent_moe_use_norm
            self.routed_expert_norm = (
                RMSNorm(self._latent, config.rms_norm_eps) if normed else nn.Identity()
            )
        self.shared_experts = None
        if shared := config.num_shared_experts:
            self.shared_experts = Mlp(
                config, engine, f"{prefix}.shared_experts", shared * inner, reduce_results=False
            )

    def forward(self, x: Tensor) -> Any:
        shared = start_shared(partial(self.shared_experts, x)) if self.shared_experts else None
        logits, finished = self.gate(x)[0], self.experts.finished
        if not self._latent:
            return finished(self.experts(x, logits, self._routing, shared))
        latent = self.experts(self.routed_expert_down_proj(x)[0], logits, self._routing)
        # The norm is not linear, so the ranks' parts are added up before it.
        routed = self.routed_expert_up_proj(self.routed_expert_norm(finished(latent)))[0]
        return routed + finished(shared()) if shared else routed
