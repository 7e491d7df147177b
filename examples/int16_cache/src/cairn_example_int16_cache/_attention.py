"""Tensors are [tokens, heads, width]."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cairn_example_int16_cache._cache import Int16Spec
from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation


@Operation
def int16_cache_write(entries: Tensor, cache: Any) -> None:
    """Store each token's key and value, which lie side by side."""
    cache.write(entries)


class Int16Attention(Attention):
    priority = 1
    cache: Any

    @classmethod
    def accepts(cls, shape: AttentionShape) -> bool:
        return shape.dtype is torch.float32 and not (shape.window or shape.soft_cap)

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape

    @property
    def cache_spec(self) -> Int16Spec:
        return Int16Spec(self._shape.kv_heads, self._shape.key_width + self._shape.value_width)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        int16_cache_write(torch.cat(self.cache.index.joined(key, value), dim=2), self.cache)
        outside_graph(self._attend_rows, query, out)  # It loops over lengths on the host.

    def _attend_rows(self, query: Tensor, out: Tensor) -> None:
        index = self.cache.index
        for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
            if not (length := index.host_lengths[row]):  # Padding, whose result must be finite.
                out[start:stop] = 0
                continue
            entries = self.cache.read(row, length).transpose(0, 1)
            keys, values = entries.tensor_split([self._shape.key_width], dim=2)
            mask = query.new_ones(stop - start, length, dtype=torch.bool).tril(
                length - stop + start
            )
            own, scale = query[start:stop].transpose(0, 1), self._shape.scale
            out[start:stop] = functional.scaled_dot_product_attention(
                own, keys, values, mask, scale=scale, enable_gqa=True
            ).transpose(0, 1)
