"""A decoder layer. `config` is transformers' text configuration."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_cairn.attention import AttentionShape
from vllm_cairn.collectives import tensor_group
from vllm_cairn.ops import rope
from vllm_cairn.parts import Linears, vector
from vllm_cairn_moe.experts import Experts
from vllm_cairn_moe.ops import Routing, clipped_gate, start_shared
from vllm_cairn_sparse.blocks import BlockAttention


class _Attention(nn.Module):
    def __init__(self, config: Any, engine: VllmConfig, prefix: str, is_sparse: bool) -> None:
        super().__init__()
        make, hidden, width = Linears(engine, prefix), config.hidden_size, config.head_dim
        total, total_kv = config.num_attention_heads, config.num_key_value_heads
        self.qkv_proj = make.qkv("qkv_proj", hidden, width, total, total_kv)
        self.o_proj = make.row_parallel("o_proj", total * width, hidden)
        self.q_norm, self.k_norm = (GemmaRMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.rotary_emb: Any = get_rope(
            width, config.max_position_embeddings, rope_parameters=config.rope_parameters
        )
        heads, kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self._heads, self._width, scale = [heads, kv_heads, kv_heads], width, width**-0.5
        self._is_sparse = is_sparse
        self.attn: nn.Module
        if not is_sparse:
            options: dict[str, Any] = {"cache_config": engine.cache_config}
            self.attn = Attention(heads, width, scale, kv_heads, prefix=f"{prefix}.attn", **options)
            return
        narrow, ranks = config.index_head_dim, tensor_group()
        self.index_q_proj = make.replicated("index_q_proj", hidden, total_kv * narrow)
        self.index_k_proj = make.replicated("index_k_proj", hidden, narrow)
        self.index_q_norm = GemmaRMSNorm(narrow, config.rms_norm_eps)
        self.index_k_norm = GemmaRMSNorm(narrow, config.rms_norm_eps)
        first = ranks.rank * total_kv // ranks.size
        self._own_heads = slice(first, first + kv_heads)
        shape = AttentionShape(heads, kv_heads, width, width, scale, torch.get_default_dtype())
        blocks = config.index_block_size, config.index_topk_blocks
        self.attn = BlockAttention(shape, narrow, *blocks, first)

    def forward(self, positions: Tensor, x: Tensor) -> Any:
        def turned(heads: Tensor) -> Tensor:
            return rope(heads, positions, self.rotary_emb.cos_sin_cache, False)

        query, key, value = (
            self.qkv_proj(x)[0].unflatten(1, (-1, self._width)).split(self._heads, 1)
        )
        query, key = turned(self.q_norm(query)), turned(self.k_norm(key))
        if not self._is_sparse:
            return self.o_proj(self.attn(query.flatten(1), key.flatten(1), value.flatten(1)))[0]
        index_key = self.index_k_proj(x)[0][:, None]
        index_query = self.index_q_proj(x)[0].unflatten(1, (-1, index_key.shape[2]))
        index_query = turned(self.index_q_norm(index_query[:, self._own_heads]))
        out = self.attn(query, key, value, index_query, turned(self.index_k_norm(index_key)))
        return self.o_proj(out.flatten(1))[0]


def _activation(config: Any) -> Any:
    return lambda x: clipped_gate(x, config.swiglu_limit, config.swiglu_alpha, 1.0)


class _Mlp(nn.Module):
    def __init__(self, config: Any, make: Linears, width: int, reduce_results: bool = True) -> None:
        super().__init__()
        self.gate_up_proj = make.merged("gate_up_proj", config.hidden_size, [width, width])
        self.down_proj = make.row_parallel("down_proj", width, config.hidden_size, reduce_results)
        self._activation = _activation(config)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self._activation(self.gate_up_proj(x)[0]))[0]


class _Mixture(nn.Module):
    def __init__(self, config: Any, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        hidden, count = config.hidden_size, config.num_local_experts
        self.gate = ReplicatedLinear(hidden, count, bias=False, params_dtype=torch.float32)
        self.gate.e_score_correction_bias = bias = vector(count)
        self._routing = Routing(
            config.num_experts_per_tok, "sigmoid", True, config.routed_scaling_factor, bias.data
        )
        self.experts = Experts(
            *(count, hidden, config.intermediate_size, _activation(config)),
            *(("w1", "w3", "w2"), engine.quant_config, f"{prefix}.experts"),
        )
        make = Linears(engine, f"{prefix}.shared_experts")
        self.shared_experts = _Mlp(config, make, config.shared_intermediate_size, False)

    def forward(self, x: Tensor) -> Tensor:
        shared = start_shared(partial(self.shared_experts, x))
        return self.experts.finished(self.experts(x, self.gate(x)[0], self._routing, shared))


class Layer(nn.Module):
    def __init__(
        self, config: Any, engine: VllmConfig, prefix: str, is_sparse: bool, has_experts: bool
    ) -> None:
        super().__init__()
        self.self_attn = _Attention(config, engine, f"{prefix}.self_attn", is_sparse)
        self.mlp = (
            _Mixture(config, engine, f"{prefix}.mlp")
            if has_experts
            else _Mlp(config, Linears(engine, f"{prefix}.mlp"), config.dense_intermediate_size)
        )
        self.input_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, positions: Tensor, x: Tensor, rest: Tensor | None) -> tuple[Tensor, Tensor]:
        """The hidden state is `x` plus `rest`, and is returned in two such terms."""
        x, rest = (self.input_layernorm(x), x) if rest is None else self.input_layernorm(x, rest)
        x, total = self.post_attention_layernorm(self.self_attn(positions, x), rest)
        return self.mlp(x), total
