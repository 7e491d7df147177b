"""One attention layer."""

from functools import partial

from torch import Tensor

from vllm_cairn.attention import Attention, AttentionShape
from vllm_cairn.caches import CacheShape, PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn_paged import ops
from vllm_cairn_paged.coding import CodableLayer
from vllm_cairn_paged.long_rows import attend_long_rows, short_tokens


class PagedAttention(Attention, CodableLayer):
    """Causal attention, with or without a window and a cap."""

    content = "heads"

    has_readers = False
    newest: tuple[Tensor, Tensor]
    """What `write` returned, for the layers that read this cache, if ranks share it out."""

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self.cache_shape = CacheShape(
            shape.kv_heads, shape.key_width, shape.value_width, shape.dtype, shape.window
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        attend_cached(self.cache, self._shape, query, *self.write(key, value), out, None)

    def write(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Cache the whole step's keys and values, and return them."""
        key, value = self.cache.index.joined(key, value)
        ops.cache_write(key, value, self.cache)
        if self.has_readers and self.cache.index.is_sharded:
            self.newest = key, value
        return key, value


def attend_cached(
    cache: PagedCache,
    shape: AttentionShape,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """`paged_attention`, also over shards. `key` and `value` are what the step has cached."""
    index, attend = cache.index, partial(ops.paged_attention, cache, shape)
    if not index.is_sharded:
        attend(query, out, lse)
        return
    assert not any((shape.window, shape.soft_cap, shape.alibi_slopes)), "shards are plain"

    def by_rows(query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor | None) -> None:
        if tokens := short_tokens(index):
            sums = None if lse is None else lse[:tokens]
            index.attend_held(attend, out[:tokens], query[:tokens], lse=sums)
        attend_long_rows(cache, shape.scale, query, (key, value), out, sums=lse)

    if index.all_short:
        index.attend_held(attend, out, query, lse=lse)
    else:
        outside_graph(by_rows, query, key, value, out, lse)
