"""ZAYA1: convolutions over queries and keys, and a router that remembers the layers before."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_cairn.collectives import tensor_group
from vllm_cairn.ops import act_and_mul, rms_norm
from vllm_cairn.parts import Linears, vector
from vllm_cairn_mamba.recurrences import Convolution
from vllm_cairn_moe.experts import Experts
from vllm_cairn_moe.ops import Routing, route
from vllm_cairn_ports._decoder import Decoder, Norm, Streams

_PROJECTIONS = "q_proj", "k_proj", "v_proj_current", "v_proj_delayed"


class _Projection(nn.Module):
    """Two convolutions in a row, one by channel and one by head, and half the values delayed.

    One `Convolution` gives the first's result at each age that the second reads, and the delay.
    """

    def __init__(self, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        config, make = engine.model_config.hf_text_config, Linears(engine, prefix)
        self._heads, self._ages = (
            [config.num_attention_heads, config.num_key_value_heads],
            config.cca_time1,
        )
        queries, keys = (heads * config.head_dim for heads in self._heads)
        for name, width in zip(_PROJECTIONS, (queries, keys, keys // 2, keys // 2), strict=True):
            self.add_module(name, make.replicated(name, config.hidden_size, width))
        both = queries + keys
        self.conv_qk_depthwise = nn.Conv1d(both, both, config.cca_time0, groups=both)
        self.conv_qk_grouped = nn.Conv1d(both, both, self._ages, groups=sum(self._heads))
        self._span, self._delayed = max(config.cca_time0 + self._ages - 1, 2), keys // 2
        channels = self._ages * both + self._delayed
        self.window = Convolution(channels, self._span, torch.get_default_dtype())

    def process_weights_after_loading(self) -> None:
        first: Any = self.conv_qk_depthwise
        second: Any = self.conv_qk_grouped
        room = self._span - first.weight.shape[2]
        filters = [functional.pad(first.weight, (room - age, age)) for age in range(self._ages)]
        delay = functional.pad(first.weight.new_ones(self._delayed, 1, 1), (self._span - 2, 1))
        biases = [*(self._ages * [first.bias]), first.bias.new_zeros(self._delayed)]
        self.window.take_weights(torch.cat([*filters, delay]), torch.cat(biases))
        by_age = second.weight.flip(2).unflatten(0, (sum(self._heads), -1))
        self._mixing = by_age.permute(0, 3, 2, 1).flatten(1, 2).contiguous()
        self._bias = second.bias.view(sum(self._heads), 1, -1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is [tokens, heads, width]."""
        query, key, current, later = (self.get_submodule(name)(x)[0] for name in _PROJECTIONS)
        past = self.window(torch.cat([*(self._ages * (query, key)), later], dim=1))
        aged = past[:, : -self._delayed].unflatten(1, (self._ages, sum(self._heads), -1))
        mixed = torch.baddbmm(self._bias, aged.permute(2, 0, 1, 3).flatten(2), self._mixing)
        queries, keys = mixed.transpose(0, 1).split(self._heads, dim=1)
        shape = len(x), self._heads[1], -1, queries.shape[2]
        means = (query.view(shape) + key.view(shape)) / 2
        values = torch.cat([current, past[:, -self._delayed :]], dim=1).view(keys.shape)
        return queries + means.flatten(1, 2), keys + means.mean(2), values


class _Attention(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str, kind: str) -> None:
        super().__init__()
        config, ranks = engine.model_config.hf_text_config, tensor_group()
        heads, kv_heads, width = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
        )
        self.qkv_proj = _Projection(engine, f"{prefix}.qkv_proj")
        self.qk_norm = nn.ParameterDict({"temp": vector(kv_heads)})
        self.o_proj = Linears(engine, prefix).row_parallel(
            "o_proj", heads * width, config.hidden_size
        )
        self.rotary = get_rope(
            width, config.max_position_embeddings, rope_parameters=config.rope_parameters[kind]
        )
        counts = heads // ranks.size, max(kv_heads // ranks.size, 1)
        firsts = (ranks.rank * each // ranks.size for each in (heads, kv_heads))
        self._own = [slice(first, first + n) for first, n in zip(firsts, counts, strict=True)]
        self.attn = Attention(
            *(counts[0], width, width**-0.5, counts[1]),
            per_layer_sliding_window=config.sliding_window if kind == "hybrid_sliding" else None,
            prefix=f"{prefix}.attn",
        )

    def forward(self, positions: Tensor, x: Tensor) -> Any:
        (query, key, value), (queries, keys) = self.qkv_proj(x), self._own
        query, key = (rms_norm(each, None, 1e-12) for each in (query[:, queries], key[:, keys]))
        key = (key * self.qk_norm["temp"][keys, None]).to(x.dtype)
        query, key = self.rotary(positions, query.flatten(1), key.flatten(1))
        return self.o_proj(self.attn(query, key, value[:, keys].flatten(1)))[0]


def _fp32_linear(inputs: int, outputs: int, bias: bool = True) -> ReplicatedLinear:
    return ReplicatedLinear(inputs, outputs, bias, params_dtype=torch.float32, return_bias=False)


class _Router(nn.Module):
    """It scores one expert more than there are, which gives nothing."""

    def __init__(self, config: Any, remembers: bool) -> None:
        super().__init__()
        width, choices = config.router_hidden_size, config.num_experts + 1
        self.down_proj = _fp32_linear(config.hidden_size, width)
        self.router_states_scale = vector(width) if remembers else None
        self.router_mlp = nn.Sequential(
            OrderedDict(
                norm=Norm(width, config.rms_norm_eps),
                **{"fc1": _fp32_linear(width, width), "first_gelu": nn.GELU()},
                **{"fc2": _fp32_linear(width, width), "second_gelu": nn.GELU()},
                out_proj=_fp32_linear(width, choices, bias=False),
            )
        )
        self.balancing_biases = vector(choices)

    def forward(self, x: Tensor, streams: Streams) -> tuple[Tensor, Tensor]:
        state = self.down_proj(x)
        if self.router_states_scale is not None:
            state = state.addcmul(streams["router"], self.router_states_scale)
        streams["router"] = state
        routing = Routing(1, "softmax", False, bias=self.balancing_biases.data)
        weights, chosen = route(self.router_mlp(state), routing)
        is_real = chosen.float() < len(self.balancing_biases) - 1
        return weights * is_real, chosen * is_real


class _Sum(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden_states_scale, self.hidden_states_bias = vector(width), vector(width)
        self.residual_scale, self.residual_bias = vector(width), vector(width)

    def forward(self, branch: Tensor, residual: Tensor) -> Any:
        kept = (residual + self.residual_bias) * self.residual_scale
        return kept.addcmul(branch + self.hidden_states_bias, self.hidden_states_scale)


class _Layer(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str, number: int) -> None:
        super().__init__()
        config = engine.model_config.hf_text_config
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        self.self_attn = _Attention(engine, f"{prefix}.self_attn", config.layer_types[number])
        self.gate = _Router(config, remembers=number > 0)
        self.experts = Experts(
            *(config.num_experts, hidden, config.moe_intermediate_size),
            lambda x: act_and_mul(x, "silu"),
            *(("gate_proj", "up_proj", "down_proj"), None, ""),
        )
        self.input_layernorm = Norm(hidden, epsilon)
        self.post_attention_layernorm = Norm(hidden, epsilon)
        self.post_attention_residual_scale = _Sum(hidden)
        self.post_mlp_residual_scale = _Sum(hidden)
        self._dtype = torch.get_default_dtype()

    def forward(self, positions: Tensor, streams: Streams) -> None:
        x = streams["residual"]
        branch = self.self_attn(positions, self.input_layernorm(x).to(self._dtype))
        x = self.post_attention_residual_scale(branch, x)
        normed = self.post_attention_layernorm(x)
        branch = self.experts.answer(normed.to(self._dtype), *self.gate(normed, streams))
        streams["residual"] = self.post_mlp_residual_scale(self.experts.finished(branch), x)


class Zaya(Decoder):
    is_hybrid = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_text_config
        for key in "attention_bias", "lm_head_bias", "single_forward":
            if getattr(config, key, None):
                raise NotImplementedError(f"vllm-cairn-ports does not implement {key}")
        if config.hidden_act != "silu":
            raise NotImplementedError(f"vllm-cairn-ports does not implement {config.hidden_act}")
        super().__init__(vllm_config, _Layer, {"router": config.router_hidden_size})
        self.input_hidden_states_scale = vector(config.hidden_size)
        self.input_hidden_states_bias = vector(config.hidden_size)

    def first_residual(self, embedded: Tensor) -> Any:
        return (embedded + self.input_hidden_states_bias) * self.input_hidden_states_scale

    def renamed(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        return name.removeprefix("model.").replace(".mlp.", "."), tensor
