"""A block's attention. The context never runs through the layers: `remember` projects it."""

import math
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_cairn.attention import AttentionShape, as_attention
from vllm_cairn.caches import CacheShape, PagedLayer
from vllm_cairn.collectives import tensor_group
from vllm_cairn.ops import rope
from vllm_cairn.parts import Linears
from vllm_cairn_dspark._config import DraftConfig
from vllm_cairn_mla.block import LatentBlock
from vllm_cairn_paged.ops import cache_write, paged_attention


class GroupedAttention(nn.Module, PagedLayer):
    """Qwen3's."""

    def __init__(self, config: DraftConfig, layer: int, make: Linears) -> None:
        super().__init__()
        make = attrs.evolve(make, bias=config.attention_bias)
        hidden, heads = config.hidden_size, config.num_attention_heads
        width = config.get("head_dim", hidden // heads)
        self.q_proj = make.column_parallel("q_proj", hidden, heads * width)
        # Without queries, which the context does not need.
        self.kv_proj = make.qkv("kv_proj", hidden, width, 0, config.num_key_value_heads)
        self.o_proj = make.row_parallel("o_proj", heads * width, hidden)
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
        return rope(x, positions, self.rotary_emb.cos_sin_cache, self._adjacent)


class LatentBlockAttention(LatentBlock):
    """DeepSeek's, as in the draft for Kimi K3."""

    def __init__(self, config: DraftConfig, layer: int, make: Linears) -> None:
        given, sharpening = dict(config.rope_parameters), 1.0
        if given["rope_type"] != "default":
            given["rope_type"] = "deepseek_yarn"
            sharpening = (1 + 0.1 * given.get("mscale_all_dim", 0) * math.log(given["factor"])) ** 2
        super().__init__(config, make, config.rms_norm_eps, sharpening)
        length = config.max_position_embeddings
        self.rotary_emb: Any = get_rope(config.qk_rope_head_dim, length, False, given)
        causal, _ = config.visibility(layer)
        self.attention.cache_shape = attrs.evolve(self.attention.cache_shape, causal=causal)

    def remember(self, positions: Tensor, x: Tensor) -> None:
        cache = self.attention.cache
        latent, key = cache.index.joined(*self._rotated(positions, *self.compressed(x)))
        cache_write(latent, key, cache)

    def forward(self, positions: Tensor, x: Tensor) -> Any:
        queries = self._rotated(positions, *self.queries(x))
        out = self.attention(*queries, *self._rotated(positions, *self.compressed(x)))
        return self.o_proj(out.flatten(1))[0]

    def _rotated(self, positions: Tensor, plain: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        return plain, rope(rotary, positions, self.rotary_emb.cos_sin_cache, True)
