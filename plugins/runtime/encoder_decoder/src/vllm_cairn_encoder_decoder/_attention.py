"""Attention of the decoder's tokens to the encoder's output."""

from typing import Any

import attrs
from torch import Tensor

from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn_encoder_decoder._cache import CrossCache
from vllm_cairn_paged import ops


class CrossAttention(Attention):
    supports = frozenset({"CrossAttention"})
    cache: Any

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = attrs.evolve(shape, causal=False, extras={})
        self.cache_shape = CrossCache(
            shape.kv_heads, shape.key_width, shape.value_width, shape.dtype
        )

    def attend(self, query: Tensor, key: Tensor | None, value: Tensor | None, out: Tensor) -> None:
        """The keys and values are those of the requests whose first step this is, if any."""
        if key is not None and value is not None:
            ops.cache_write(
                key, value, attrs.evolve(self.cache, index=self.cache.index.for_writing)
            )
        ops.paged_attention(self.cache, self._shape, query, out, None)
