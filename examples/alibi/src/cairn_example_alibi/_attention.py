"""Tensors are [tokens, heads, width]."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn import StartupError
from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn.caches import CacheShape
from vllm_cairn.capture import outside_graph


class AlibiAttention(Attention):
    supports = frozenset({"alibi_slopes"})

    @classmethod
    def accepts(cls, shape: AttentionShape) -> bool:
        return shape.alibi_slopes is not None and not (shape.window or shape.soft_cap)

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self.cache_shape = CacheShape(
            shape.kv_heads, shape.key_width, shape.value_width, shape.dtype
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        cache, size = self.cache, self.cache.index.block_size
        if cache.index.is_sharded:
            raise StartupError("ALiBi needs a request's whole cache.", "Start without DCP.")
        key, value = cache.index.joined(key, value)
        slots = cache.index.slots[: len(key)].long().clamp(min=0)  # Padding goes to block 0.
        cache.keys[slots // size, slots % size] = key
        cache.values[slots // size, slots % size] = value
        outside_graph(self._attend_rows, query, out)  # It loops over lengths on the host.

    def _attend_rows(self, query: Tensor, out: Tensor) -> None:
        slopes = torch.tensor(self._shape.alibi_slopes, device=query.device)[:, None, None]
        index = self.cache.index
        for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
            if not (length := index.host_lengths[row]):  # Padding, whose result must be finite.
                out[start:stop] = 0
                continue
            seen = torch.arange(length, device=query.device)
            age = seen[length - (stop - start) :, None] - seen
            bias = (-slopes * age).masked_fill(age < 0, -torch.inf)
            inputs = query[start:stop], *self.cache.held(row, 0, length)
            q, k, v = (each.float().transpose(0, 1) for each in inputs)
            result = functional.scaled_dot_product_attention(
                q, k, v, bias, scale=self._shape.scale, enable_gqa=True
            )
            out[start:stop] = result.transpose(0, 1)
