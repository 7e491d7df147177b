"""Attention in which every token sees its whole prompt, or a window to either side."""

import attrs
from torch import Tensor

from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn_paged import ops
from vllm_cairn_pooling._scratch import ScratchCache


class EncoderAttention(Attention):
    """It goes through a scratch cache, so that a device's paged kernels and graphs serve it."""

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = attrs.evolve(shape, causal=False)
        self.cache_shape = ScratchCache(
            shape.kv_heads, shape.key_width, shape.value_width, shape.dtype
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        ops.cache_write(key, value, self.cache)
        ops.paged_attention(self.cache, self._shape, query, out, None)
