"""One attention layer."""

from typing import cast

import attrs
import torch
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.attention import AttentionShape
from vllm_cairn.capture import outside_graph
from vllm_cairn.loading import ModelEdit
from vllm_cairn_paged.layer import PagedAttention, attend_cached
from vllm_cairn_variants._spans import SPANS, Spans
from vllm_cairn_variants.ops import add_sinks, attention_with_sinks

_CHUNKED = "ChunkedLocalAttention"
_VARIANTS = frozenset({"alibi_slopes", "sinks", "kv_source", _CHUNKED, *SPANS})


class VariantAttention(PagedAttention):
    """Its cache is a plain layer's, so whatever codes that for `--kv-cache-dtype` codes this."""

    priority = -1  # A plugin of the user's own goes first.
    supports = _VARIANTS | {"kv_cache_dtype"}

    @classmethod
    def accepts(cls, shape: AttentionShape) -> bool:
        if shape.variants & SPANS:  # Neither of these says how to look ahead.
            return not shape.variants & {"alibi_slopes", _CHUNKED}
        return bool(shape.variants & _VARIANTS)

    def __init__(self, shape: AttentionShape) -> None:
        self.unshardable = set() if shape.window else shape.variants & {"alibi_slopes", *SPANS}
        self._sinks, self._source = shape.sinks, cast(PagedAttention | None, shape.kv_source)
        self.spans = Spans(shape) if shape.variants & SPANS else None
        if _CHUNKED in shape.extras:  # What has left a window of that size is in no query's chunk.
            size = shape.extras[_CHUNKED].attention_chunk_size
            shape = attrs.evolve(shape, window=size, chunk=size)
        super().__init__(attrs.evolve(shape, sinks=None, kv_source=None, extras={}))
        if self._source:
            del self.cache_shape
            self._source.has_readers = True

    def attend(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        cache = (self._source or self).cache
        if not self._source:
            key, value = self.write(key, value)
        elif cache.index.is_sharded:
            key, value = self._source.newest
        spans = self.spans if self.spans and Spans.may_be_in(cache.index) else None
        if self._sinks is None and spans is None:
            attend_cached(cache, self._shape, query, key, value, out, None)
            return
        if self._sinks is not None and not (spans or cache.index.is_sharded):
            attention_with_sinks(cache, self._shape, query, out, self._sinks.data)
            return
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
        attend_cached(cache, self._shape, query, key, value, out, lse)
        if spans:
            outside_graph(spans.look_ahead, cache, query, out, lse)
        if self._sinks is not None:
            add_sinks(out, lse, self._sinks.data)


class RequireWholeCaches(ModelEdit):
    def built(self, model: nn.Module) -> None:
        for module in model.modules():
            layer = getattr(getattr(module, "impl", None), "attention", None)
            if isinstance(layer, VariantAttention) and layer.unshardable:
                raise StartupError(
                    f"The model's attention has {' and '.join(sorted(layer.unshardable))}, so its "
                    "cache cannot be shared out.",
                    "The nearest that works is --decode-context-parallel-size 1.",
                )
