"""Ergo: a norm after each expert, and a gate on each residual sum."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_cairn.ops import rms_norm, rope
from vllm_cairn.parts import Linears, vector
from vllm_cairn_moe.experts import Experts
from vllm_cairn_moe.ops import Routing, add_by_expert
from vllm_cairn_ports._decoder import Decoder, Norm, Streams

_RENAMED = {
    r"^tok_embeddings": "embed_tokens",
    r"^output": "lm_head",
    r"\.gate_kernel$": ".gate.weight",
    r"\.shared_(up|down)_proj$": r".shared.\1.weight",
    r"\.(up|down)_proj$": r".experts.\1_proj",
    r"\.expert_output_norm\.scale$": ".expert_scales",
    r"\.shared_expert_output_norm\.scale$": ".shared_norm.weight",
}
_TRANSPOSED = "gate_kernel", "shared_up_proj", "shared_down_proj"


def _squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


def _derive_layer_types(config: Any) -> None:
    """The released checkpoints give rules, which only transformers' configuration applies."""
    if not hasattr(config, "layer_types"):
        layers = range(config.num_hidden_layers)
        config.sliding_window = config.local_attention_window
        config.layer_types = [
            "sliding_attention" if config.is_local_layer(n) else "full_attention" for n in layers
        ]
        config.mlp_layer_types = ["sparse" if config.is_moe_layer(n) else "dense" for n in layers]


def _angles(engine: VllmConfig) -> Tensor:
    """For `rope`. In fp32, those of a long context would lose their phase."""
    config = engine.model_config.hf_text_config
    rotary = config.rope_parameters.get("sliding_attention", config.rope_parameters)
    if rotary["rope_type"] != "default":
        raise NotImplementedError(f"vllm-cairn-ports has no {rotary['rope_type']} rotation for it")
    width = config.hidden_size // config.num_attention_heads
    rates = rotary["rope_theta"] ** -(torch.arange(0, width, 2, device="cpu").float() / width)
    turns = (
        torch.arange(engine.model_config.max_model_len, device="cpu").double().outer(rates.double())
    )
    table = torch.cat([turns.cos(), turns.sin()], dim=1).to(torch.get_default_dtype())
    return table.to(torch.get_default_device())


class _Attention(nn.Module):
    angles: Tensor | None

    def __init__(self, engine: VllmConfig, prefix: str, angles: Tensor | None) -> None:
        """Only a layer with a window has `angles`."""
        super().__init__()
        config, make = engine.model_config.hf_text_config, Linears(engine, prefix)
        hidden, heads = config.hidden_size, config.num_attention_heads
        width = hidden // heads
        self.wqkv = make.qkv("wqkv", hidden, width, heads, config.num_key_value_heads)
        self.wo = make.row_parallel("wo", hidden, hidden)
        self.q_norm, self.k_norm = (RMSNorm(width, config.rms_norm_eps) for _ in "qk")
        self._heads = self.wqkv.num_heads, *(2 * [self.wqkv.num_kv_heads])
        self.register_buffer("angles", angles, persistent=False)
        sharpness = (angles is None and config.global_attention_scale) or 1
        self.attn = Attention(
            *(self._heads[0], width, sharpness * width**-0.5, self._heads[1]),
            per_layer_sliding_window=None if angles is None else config.sliding_window,
            prefix=f"{prefix}.attn",
        )

    def forward(self, positions: Tensor, x: Tensor) -> Any:
        heads = self.wqkv(x)[0].unflatten(1, (sum(self._heads), -1))
        query, key, value = heads.split(self._heads, dim=1)
        query, key = self.q_norm(query), self.k_norm(key)
        if self.angles is not None:
            query, key = (rope(each, positions, self.angles, True) for each in (query, key))
        return self.wo(self.attn(query.flatten(1), key.flatten(1), value.flatten(1)))[0]


class _Mlp(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str, inner: int) -> None:
        super().__init__()
        hidden, make = engine.model_config.get_hidden_size(), Linears(engine, prefix)
        self.up = make.column_parallel("up", hidden, inner)
        self.down = make.row_parallel("down", inner, hidden)

    def forward(self, x: Tensor) -> Any:
        return self.down(_squared_relu(self.up(x)[0]))[0]


class _NormedExperts(Experts):
    transposed = True
    scales: Tensor
    epsilon: float

    def afterwards(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The norm needs an expert's whole answer, of which each rank then passes on a share."""
        ranks = self.placement.slicing
        unit = rms_norm(ranks.all_reduce(rows).float(), None, self.epsilon)
        scales = add_by_expert(torch.zeros_like(unit), self.scales, counts)
        return (unit * scales / ranks.size).to(rows.dtype)


class _Mixture(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        self._config = config = engine.model_config.hf_text_config
        hidden, count = config.hidden_size, config.num_experts
        self.gate = ReplicatedLinear(hidden, count, bias=False, params_dtype=torch.float32)
        self.router_bias, self.expert_scales = vector(count), vector(count, hidden)
        self.experts = _NormedExperts(
            *(count, hidden, config.moe_intermediate_size, _squared_relu),
            *(("up_proj", None, "down_proj"), None, f"{prefix}.experts"),
        )
        self.shared = _Mlp(engine, f"{prefix}.shared", config.shared_intermediate_size)
        self.shared_norm = Norm(hidden, config.rms_norm_eps)

    def process_weights_after_loading(self) -> None:
        config = self._config
        own = torch.stack([self.expert_scales.data[each] for each in self.experts.placement.held])
        self.experts.register_buffer("scales", own, persistent=False)
        self.experts.epsilon = config.rms_norm_eps
        top, scale = config.num_experts_per_tok, config.moe_routed_scaling_factor
        self._routing = Routing(top, "sigmoid", True, scale, self.router_bias.data)

    def forward(self, x: Tensor) -> Any:
        routed = self.experts.finished(self.experts(x, self.gate(x)[0], self._routing))
        return routed + self.shared_norm(self.shared(x))


class _Gate(nn.Module):
    """The squares of its weights for a branch and for the residual add up to 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = vector(width)

    def process_weights_after_loading(self) -> None:
        self._new = self.scale.sigmoid()
        self._old = ((1 + self._new) * functional.sigmoid(-self.scale)).sqrt()

    def forward(self, branch: Tensor, residual: Tensor) -> Tensor:
        return torch.addcmul(self._old * residual, self._new, branch)


class _Layer(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str, number: int, angles: Tensor) -> None:
        super().__init__()
        config, inner = engine.model_config.hf_text_config, f"{prefix}.feed_forward"
        has_window = config.layer_types[number] == "sliding_attention"
        self.attention = _Attention(engine, f"{prefix}.attention", angles if has_window else None)
        self.feed_forward = (
            _Mlp(engine, inner, config.first_dense_intermediate_size)
            if config.mlp_layer_types[number] == "dense"
            else _Mixture(engine, inner)
        )
        norms = (Norm(config.hidden_size, config.rms_norm_eps) for _ in range(4))
        self.attention_norm, self.post_attention_norm, self.ffn_norm, self.post_ffn_norm = norms
        self.post_attention_residual = _Gate(config.hidden_size)
        self.post_ffn_residual = _Gate(config.hidden_size)
        self._dtype = torch.get_default_dtype()

    def forward(self, positions: Tensor, streams: Streams) -> None:
        x = streams["residual"]
        branch = self.attention(positions, self.attention_norm(x).to(self._dtype))
        x = self.post_attention_residual(self.post_attention_norm(branch), x)
        branch = self.feed_forward(self.ffn_norm(x).to(self._dtype))
        streams["residual"] = self.post_ffn_residual(self.post_ffn_norm(branch), x)


class Ergo(Decoder):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        _derive_layer_types(vllm_config.model_config.hf_text_config)
        super().__init__(vllm_config, partial(_Layer, angles=_angles(vllm_config)), {})

    def renamed(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        tensor = tensor.T if name.endswith(_TRANSPOSED) else tensor
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        return name, tensor
