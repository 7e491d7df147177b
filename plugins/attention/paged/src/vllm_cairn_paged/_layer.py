"""One attention layer."""

import torch

from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn.caches import CacheShape
from vllm_cairn_paged import ops


class PagedAttention(Attention):
    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self.cache_shape = CacheShape(
            shape.kv_heads, shape.key_width, shape.value_width, shape.dtype, shape.window
        )

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor
    ) -> None:
        ops.cache_write(key, value, self.cache)
        ops.paged_attention(query, self.cache, self._shape, out)
