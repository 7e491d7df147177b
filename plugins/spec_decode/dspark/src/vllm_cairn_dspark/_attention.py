"""A block's attention. The context never runs through the layers: `remember` projects it."""

import math
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_cairn.attention import AttentionShape, as_attention
from vllm_cairn.caches import CacheShape, PagedLayer
from vllm_cairn.collectives import tensor_group
from vllm_cairn.ops import rotate
from vllm_cairn_dspark._config import DraftConfig
from vllm_cairn_mla.attention import LatentAttention, LatentShape
from vllm_cairn_paged.ops import cache_write, paged_attention

# Makes a linear layer from its class, its name and its sizes.
Make = Any


class GroupedAttention(nn.Module, PagedLayer):
    """Qwen3's."""

    def __init__(self, config: DraftConfig, layer: int, make: Make) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        width = config.get("head_dim", hidden // heads)
        self.q_proj = make(ColumnParallelLinear, "q_proj", hidden, heads * width, bias=bias)
        # Without queries, which the context does not need.
        self.kv_proj = make(
            QKVParallelLinear, "kv_proj", hidden, width, 0, config.num_key_value_heads, bias=bias
        )
        self.o_proj = make(RowParallelLinear, "o_proj", heads * width, hidden, bias=bias)
        self.q_norm, self.k_norm = (RMSNorm(width, config.rms_norm_eps) for _ in "qk")
        self.rotary_emb: Any = get_rope(
            width, config.max_position_embeddings, rope_parameters=config.rope_parameters
        )
        self._adjacent = not config.get("is_neox_style", True)

        (causal, window), dtype = config.visibility(layer), torch.get_default_dtype()
        own = heads // tensor_group().size, self.kv_proj.num_kv_heads
        self._shape = AttentionShape(*own, width, width, width**-0.5, dtype, window)
        self.cache_shape = CacheShape(own[1], width, width, dtype, window, causal)

    def remember(self, positions: Tensor, x: Tensor) -> None:
        key, value = self.kv_proj(x)[0].unflatten(1, (2, self._shape.kv_heads, -1)).unbind(1)
        key, value = self.cache.index.joined(self._rotate(self.k_norm(key), positions), value)
        cache_write(key, value, self.cache)

    def forward(self, positions: Tensor, x: Tensor) -> Any:
        self.remember(positions, x)
        query = self.q_proj(x)[0].unflatten(1, (self._shape.heads, -1))
        query = self._rotate(self.q_norm(query), positions)
        attend = partial(paged_attention, self.cache, self._shape)
        as_attention(self.cache.index.attend_short, attend, out := torch.empty_like(query), query)
        return self.o_proj(out.flatten(1))[0]

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(x, positions, self.rotary_emb.cos_sin_cache, self._adjacent)


class LatentBlockAttention(nn.Module):
    """DeepSeek's, as in the draft for Kimi K3."""

    def __init__(self, config: DraftConfig, layer: int, make: Make) -> None:
        super().__init__()
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
        plain, shared, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latent = config.kv_lora_rank
        self.q_a_proj = make(ReplicatedLinear, "q_a_proj", hidden, rank)
        self.q_b_proj = make(ColumnParallelLinear, "q_b_proj", rank, heads * (plain + shared))
        self.kv_a_proj_with_mqa = make(
            ReplicatedLinear, "kv_a_proj_with_mqa", hidden, latent + shared
        )
        self.kv_b_proj = make(ColumnParallelLinear, "kv_b_proj", latent, heads * (plain + value))
        self.o_proj = make(RowParallelLinear, "o_proj", heads * value, hidden)
        self.q_a_layernorm = RMSNorm(rank, config.rms_norm_eps)
        self.kv_a_layernorm = RMSNorm(latent, config.rms_norm_eps)

        rope, scale = dict(config.rope_parameters), (plain + shared) ** -0.5
        if rope["rope_type"] != "default":
            rope["rope_type"] = "deepseek_yarn"
            scale *= (1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope["factor"])) ** 2
        self.rotary_emb: Any = get_rope(shared, config.max_position_embeddings, False, rope)
        self._shape = LatentShape(heads // tensor_group().size, latent, plain, shared, value, scale)
        self.attention = LatentAttention(self._shape, self.kv_b_proj)
        causal, _ = config.visibility(layer)
        self.attention.cache_shape = attrs.evolve(self.attention.cache_shape, causal=causal)

    def remember(self, positions: Tensor, x: Tensor) -> None:
        cache = self.attention.cache
        latent, key = cache.index.joined(*self._compress(positions, x))
        cache_write(latent, key, cache)

    def forward(self, positions: Tensor, x: Tensor) -> Any:
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)[0]))[0]
        heads = query.unflatten(1, (self._shape.heads, -1))
        plain, shared = heads.tensor_split([self._shape.plain_width], dim=2)
        out = self.attention(plain, self._rotate(shared, positions), *self._compress(positions, x))
        return self.o_proj(out.flatten(1))[0]

    def _compress(self, positions: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        both = self.kv_a_proj_with_mqa(x)[0][:, None]
        latent, key = both.tensor_split([self._shape.latent_width], dim=2)
        return self.kv_a_layernorm(latent), self._rotate(key, positions)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(x, positions, self.rotary_emb.cos_sin_cache, True)
