"""The two ways in which a layer mixes tokens. Neither encodes positions."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator

from vllm_cairn.collectives import tensor_group
from vllm_cairn.parts import Linears, split_vector, vector
from vllm_cairn_kimi_k3._config import KimiConfig
from vllm_cairn_mamba.ops import Forgetting, gated_norm
from vllm_cairn_mamba.recurrences import DeltaRule, RecurrenceShape
from vllm_cairn_mla.attention import LatentAttention, LatentShape

# Moonshot's model has this in its latent norms, whatever rms_norm_eps is.
_LATENT_EPSILON = 1e-6


class DeltaAttention(nn.Module):
    """KDA: the delta rule, with a decay for each key channel."""

    def __init__(self, config: KimiConfig, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        kda, hidden, make = config.kda, config.hidden_size, Linears(engine, prefix)
        heads, width = kda.num_heads, kda.head_dim
        self._kda, self._epsilon = kda, config.rms_norm_eps
        self.qkv_proj = make.merged("qkv_proj", hidden, [heads * width] * 3)
        self.f_a_proj = make.whole("f_a_proj", hidden, width)
        self.f_b_proj = make.widening("f_b_proj", width, heads * width)
        self.b_proj = make.widening("b_proj", hidden, heads)
        if kda.use_full_rank_gate:
            self.g_proj = make.widening("g_proj", hidden, heads * width)
        else:
            self.g_a_proj = make.whole("g_a_proj", hidden, width)
            self.g_b_proj = make.widening("g_b_proj", width, heads * width)
        self.o_proj = make.narrowing("o_proj", heads * width, hidden)

        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            _holding(split_vector(heads * width, 1, kda.short_conv_kernel_size)) for _ in "qkv"
        )
        self.o_norm = _holding(vector(width))
        self.dt_bias, self.A_log = split_vector(heads * width), split_vector(heads)
        self.A_log.weight_loader = _load_rates

        cache = engine.cache_config
        dtypes = MambaStateDtypeCalculator.kda_state_dtype(
            engine.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
        )
        own = len(self.A_log)
        shape = RecurrenceShape(own, own, width, width, kda.short_conv_kernel_size, *dtypes[:2])
        self.recurrence = DeltaRule(shape)

    def process_weights_after_loading(self) -> None:
        rates = self.A_log.exp()[:, None].expand(-1, self._kda.head_dim).flatten()
        filters = torch.cat([self.q_conv1d.weight, self.k_conv1d.weight, self.v_conv1d.weight])
        forgetting = Forgetting(rates, self.dt_bias.data, self._kda.gate_lower_bound)
        self.recurrence.take_weights(filters, forgetting)

    def forward(self, x: Tensor) -> Any:
        forget = self.f_b_proj(self.f_a_proj(x)[0])[0]
        heads = self.recurrence(self.qkv_proj(x)[0], forget, self.b_proj(x)[0])
        full_rank = self._kda.use_full_rank_gate
        gate = (self.g_proj(x) if full_rank else self.g_b_proj(self.g_a_proj(x)[0]))[0]
        scale = self.o_norm.weight[None]
        gated = gated_norm(heads, gate.view(heads.shape), scale, self._epsilon, "sigmoid")
        return self.o_proj(gated.flatten(1))[0]


def _holding(weight: nn.Parameter) -> Any:
    holder = nn.Module()
    holder.register_parameter("weight", weight)
    return holder


def _load_rates(parameter: nn.Parameter, tensor: Tensor) -> None:
    """Kimi Linear stores one for each head in four dimensions, and K3 pads them to 128."""
    group = tensor_group()
    heads = len(parameter) * group.size
    if tensor.numel() not in (heads, max(heads, 128)):
        raise ValueError(f"it must have {heads} values")
    parameter.data.copy_(tensor.flatten()[:heads].chunk(group.size)[group.rank].clone())


class GatedLatentAttention(nn.Module):
    """MLA whose shared key channels are never rotated, with an optional gate on its output."""

    def __init__(self, config: KimiConfig, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        hidden, heads, make = (
            config.hidden_size,
            config.num_attention_heads,
            Linears(engine, prefix),
        )
        plain, shared, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latent, rank = config.kv_lora_rank, config.q_lora_rank
        own = heads // tensor_group().size
        self._shape = LatentShape(own, latent, plain, shared, value, (plain + shared) ** -0.5)
        self._low_rank, self._gated = rank is not None, config.mla_use_output_gate
        if self._low_rank:
            self.q_a_proj = make.whole("q_a_proj", hidden, rank)
            self.q_a_layernorm = RMSNorm(rank, _LATENT_EPSILON)
            self.q_b_proj = make.widening("q_b_proj", rank, heads * (plain + shared))
        else:
            self.q_proj = make.widening("q_proj", hidden, heads * (plain + shared))
        self.kv_a_proj_with_mqa = make.whole("kv_a_proj_with_mqa", hidden, latent + shared)
        self.kv_a_layernorm = RMSNorm(latent, _LATENT_EPSILON)
        self.kv_b_proj = make.widening("kv_b_proj", latent, heads * (plain + value))
        if self._gated:
            self.g_proj = make.widening("g_proj", hidden, heads * value)
        self.o_proj = make.narrowing("o_proj", heads * value, hidden)
        self.attention = LatentAttention(self._shape, self.kv_b_proj)

    def forward(self, x: Tensor) -> Any:
        shape = self._shape
        if self._low_rank:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)[0]))[0]
        else:
            query = self.q_proj(x)[0]
        queries = query.unflatten(1, (shape.heads, -1)).tensor_split([shape.plain_width], dim=2)
        latent, key = self.kv_a_proj_with_mqa(x)[0][:, None].tensor_split([shape.latent_width], 2)
        out = self.attention(*queries, self.kv_a_layernorm(latent), key).flatten(1)
        if self._gated:
            out = out * self.g_proj(x)[0].sigmoid()
        return self.o_proj(out)[0]
