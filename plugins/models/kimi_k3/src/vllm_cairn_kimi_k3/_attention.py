"""The two ways in which a layer mixes tokens. Neither encodes positions."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator

from vllm_cairn.collectives import tensor_group
from vllm_cairn.parts import Linears, split_vector, vector
from vllm_cairn_kimi_k3._config import KimiConfig
from vllm_cairn_mamba.ops import Forgetting, gated_norm
from vllm_cairn_mamba.recurrences import DeltaRule, RecurrenceShape
from vllm_cairn_mla.block import LatentBlock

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
        self.f_a_proj = make.replicated("f_a_proj", hidden, width)
        self.f_b_proj = make.column_parallel("f_b_proj", width, heads * width)
        self.b_proj = make.column_parallel("b_proj", hidden, heads)
        if kda.use_full_rank_gate:
            self.g_proj = make.column_parallel("g_proj", hidden, heads * width)
        else:
            self.g_a_proj = make.replicated("g_a_proj", hidden, width)
            self.g_b_proj = make.column_parallel("g_b_proj", width, heads * width)
        self.o_proj = make.row_parallel("o_proj", heads * width, hidden)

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


class GatedLatentAttention(LatentBlock):
    """MLA whose shared key channels are never rotated, with an optional gate on its output."""

    def __init__(self, config: KimiConfig, engine: VllmConfig, prefix: str) -> None:
        super().__init__(config, make := Linears(engine, prefix), _LATENT_EPSILON)
        self.g_proj = None
        if config.mla_use_output_gate:
            outputs = config.num_attention_heads * config.v_head_dim
            self.g_proj = make.column_parallel("g_proj", config.hidden_size, outputs)

    def forward(self, x: Tensor) -> Any:
        out = self.attention(*self.queries(x), *self.compressed(x)).flatten(1)
        if self.g_proj is not None:
            out = out * self.g_proj(x)[0].sigmoid()
        return self.o_proj(out)[0]
