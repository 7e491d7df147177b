"""One attention layer."""

import attrs
import torch
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.attention import AttentionShape
from vllm_cairn.loading import ModelEdit
from vllm_cairn_paged.layer import PagedAttention
from vllm_cairn_paged.ops import cache_write, paged_attention
from vllm_cairn_variants.ops import add_sinks

_CHUNKED = "ChunkedLocalAttention"
_VARIANTS = frozenset({"alibi_slopes", "sinks", "kv_source", _CHUNKED})


class VariantAttention(PagedAttention):
    """Its cache is a plain layer's, so whatever codes that for `--kv-cache-dtype` codes this."""

    priority = -1  # A plugin of the user's own goes first.
    supports = _VARIANTS | {"kv_cache_dtype"}

    @classmethod
    def accepts(cls, shape: AttentionShape) -> bool:
        return bool(shape.variants & _VARIANTS)

    def __init__(self, shape: AttentionShape) -> None:
        self.variants = shape.variants & _VARIANTS
        self._sinks, self._source = shape.sinks, shape.kv_source
        if _CHUNKED in shape.extras:  # What has left a window of that size is in no query's chunk.
            size = shape.extras[_CHUNKED].attention_chunk_size
            shape = attrs.evolve(shape, window=size, chunk=size)
        super().__init__(attrs.evolve(shape, sinks=None, kv_source=None, extras={}))
        if self._source:
            del self.cache_shape

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        cache = (self._source or self).cache
        if not self._source:
            key, value = cache.index.joined(key, value)
            cache_write(key, value, cache)
        if self._sinks is None:
            paged_attention(cache, self._shape, query, out, None)
            return
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
        paged_attention(cache, self._shape, query, out, lse)
        add_sinks(out, lse, self._sinks.data)


class RequireWholeCaches(ModelEdit):
    def built(self, model: nn.Module) -> None:
        for module in model.modules():
            layer = getattr(getattr(module, "impl", None), "attention", None)
            if isinstance(layer, VariantAttention):
                raise StartupError(
                    f"The model's attention has {' and '.join(sorted(layer.variants))}, so its "
                    "cache cannot be shared out.",
                    "The nearest that works is --decode-context-parallel-size 1.",
                )
