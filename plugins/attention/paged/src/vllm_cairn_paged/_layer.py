"""One attention layer."""

from functools import partial

from torch import Tensor

from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn.caches import CacheShape
from vllm_cairn.capture import outside_graph
from vllm_cairn_paged import ops
from vllm_cairn_paged.coding import CodableLayer
from vllm_cairn_paged.long_rows import attend_long_rows, short_tokens


class PagedAttention(Attention, CodableLayer):
    """Causal attention, with or without a window and a cap."""

    content = "heads"

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self.cache_shape = CacheShape(
            shape.kv_heads, shape.key_width, shape.value_width, shape.dtype, shape.window
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        index = self.cache.index
        key, value = index.joined(key, value)
        ops.cache_write(key, value, self.cache)
        if not index.is_sharded:
            ops.paged_attention(self.cache, self._shape, query, out, None)
        elif index.all_short:
            self._attend_short(query, out)
        else:
            outside_graph(self._attend_rows, query, key, value, out)

    def _attend_short(self, query: Tensor, out: Tensor) -> None:
        assert not any((self._shape.window, self._shape.soft_cap)), "shards need plain attention"
        attend = partial(ops.paged_attention, self.cache, self._shape)
        self.cache.index.attend_short(attend, out, query)

    def _attend_rows(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        if tokens := short_tokens(self.cache.index):
            self._attend_short(query[:tokens], out[:tokens])
        attend_long_rows(self.cache, self._shape.scale, query, (key, value), out)
