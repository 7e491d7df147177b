"""Latent attention with its projections, for a plugin's model."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_cairn.collectives import tensor_group
from vllm_cairn.parts import Linears
from vllm_cairn_mla.attention import LatentAttention, LatentShape

__all__ = ["LatentBlock"]


class LatentBlock(nn.Module):
    """Its modules and the keys of `config` have DeepSeek's names. A subclass has the `forward`."""

    def __init__(self, config: Any, make: Linears, epsilon: float, sharpening: float = 1) -> None:
        super().__init__()
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
        plain, shared, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latent, scale = config.kv_lora_rank, sharpening * (plain + shared) ** -0.5
        self._shape = LatentShape(heads // tensor_group().size, latent, plain, shared, value, scale)
        self._low_rank = rank is not None
        if self._low_rank:
            self.q_a_proj = make.replicated("q_a_proj", hidden, rank)
            self.q_a_layernorm = RMSNorm(rank, epsilon)
            self.q_b_proj = make.column_parallel("q_b_proj", rank, heads * (plain + shared))
        else:
            self.q_proj = make.column_parallel("q_proj", hidden, heads * (plain + shared))
        self.kv_a_proj_with_mqa = make.replicated("kv_a_proj_with_mqa", hidden, latent + shared)
        self.kv_a_layernorm = RMSNorm(latent, epsilon)
        self.kv_b_proj = make.column_parallel("kv_b_proj", latent, heads * (plain + value))
        self.o_proj = make.row_parallel("o_proj", heads * value, hidden)
        self.attention = LatentAttention(self._shape, self.kv_b_proj)

    def queries(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's plain channels, and its rotary ones, which are not yet rotated."""
        if self._low_rank:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)[0]))[0]
        else:
            query = self.q_proj(x)[0]
        heads = query.unflatten(1, (self._shape.heads, -1))
        plain, rotary = heads.tensor_split([self._shape.plain_width], dim=2)
        return plain, rotary

    def compressed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latent, and the key that all heads share, which is not yet rotated."""
        both = self.kv_a_proj_with_mqa(x)[0][:, None]
        latent, key = both.tensor_split([self._shape.latent_width], dim=2)
        return self.kv_a_layernorm(latent), key
