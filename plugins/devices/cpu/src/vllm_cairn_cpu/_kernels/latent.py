"""Latent attention: absorbed over the cache, and expanded over a span of tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.caches import CacheShape, PagedCache, lay_out_pages
from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels import _panels
from vllm_cairn_cpu._kernels.attention import (
    BLOCK,
    CACHE,
    UNSCALED,
    cache_arguments,
    cache_layout,
    is_whole,
    paged_rows,
    pages,
)
from vllm_cairn_cpu._native import Library, block_table, heads, query_rows
from vllm_cairn_cpu._signature import Signature

_PER_HEAD = Signature(
    matrices="heads",
    rows="rows",
    columns="columns",
    x="T[tokens* heads columns]/",
    out="U[tokens* heads rows]/rows",
)
_LATENT = Signature(
    lambda n: is_whole(n) and n.kv_heads == 1,
    **CACHE,
    query="T[tokens* heads key_width]/key_width",
    rotary="T[tokens* heads value_width]/value_width",
    out="T[tokens* heads key_width]/key_width",
    lse="f32?[tokens* heads]",
)
_SPAN = Signature(
    query="T[tokens* heads key_width]/key_width",
    key="T[keys kv_heads key_width]/key_width",
    value="T[keys kv_heads value_width]/value_width",
    causal="causal*",
    where=lambda n: n.heads % n.kv_heads == 0 and not (n.causal and n.tokens > n.keys),
)


def kernels(library: Library) -> list[Kernel]:
    def per_head(x: Tensor, weight: Weight, out: Tensor) -> None:
        _PER_HEAD.require(_panels.matrices_in(weight), weight.rows, weight.columns, x, out)
        x = _panels.by_rows(x)
        product = _panels.product(x, weight, None, out, out.stride(0))
        library.launch("per_head", *product, *x.shape[:2], x.stride(1), out.stride(1))

    def latent_attention(
        cache: PagedCache,
        scale: float,
        query: Tensor,
        rotary: Tensor,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        library.launch(
            "latent_attention",
            *(*pages(cache.keys, cache.values), *heads(query), *heads(rotary), *heads(out)),
            *paged_rows(cache, query.shape[0]),
            *(query.shape[1], float(scale), lse),
        )

    def attention_with_lse(
        query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool, cap: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Paged attention, over a cache that lasts for this call."""
        width = value.shape[2]
        query, key, value = map(_in_strips, (query, key, value))
        shape = CacheShape(key.shape[1], key.shape[2], value.shape[2], key.dtype)
        memory = torch.empty(-(-len(key) // BLOCK), BLOCK * shape.token_bytes, dtype=torch.uint8)
        cache = pages(*lay_out_pages(memory, shape, cache_layout(shape, BLOCK), BLOCK))
        in_order = torch.arange(len(key), dtype=torch.int32)
        slots = in_order, len(key), len(memory)
        library.launch("cache_write", *cache, *heads(key), *heads(value), *slots)

        out = torch.empty(*query.shape[:2], shape.value_width, dtype=query.dtype)
        lse = torch.empty(query.shape[:2], dtype=torch.float32)
        row = torch.tensor([0, len(query), len(key)], dtype=torch.int32)
        library.launch(
            "attention",
            *(*cache, *heads(query), *heads(out), *query_rows(row[:2], len(query))),
            *(*block_table(in_order[None], len(memory)), row[2:]),
            *(query.shape[1] // shape.heads, 0, float(scale), float(cap), causal, lse),
            *(None, 0, *UNSCALED),  # No slopes, and no chunks.
        )
        return out[..., :width].contiguous(), lse

    return [
        Kernel(
            "vllm_cairn_mla.ops:pack_heads",
            "cpu",
            lambda s: _panels.pack(s, library.lanes),
            _panels.can_pack_stack,
        ),
        Kernel("vllm_cairn_mla.ops:per_head", "cpu", per_head, _panels.is_packed),
        Kernel("vllm_cairn_mla.ops:latent_attention", "cpu", latent_attention, _takes_latent),
        Kernel("vllm_cairn_paged.ops:attention_with_lse", "cpu", attention_with_lse, _takes_span),
        Kernel(
            "vllm_cairn_variants.ops:capped_attention",
            "cpu",
            lambda query, key, value, scale, cap: attention_with_lse(
                query, key, value, scale, True, cap
            ),
            lambda query, key, value, *_: _SPAN.fits(query, key, value, True),
        ),
    ]


def _in_strips(x: Tensor) -> Tensor:
    """Zeros widen heads such as those of 72 channels, which many towers have."""
    missing = -x.shape[2] % BLOCK
    return functional.pad(x, (0, missing)) if missing else x


def _takes_latent(cache: PagedCache, scale: float, *tensors: Tensor | None) -> bool:
    return _LATENT.fits(*cache_arguments(cache), *tensors)


def _takes_span(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> bool:
    return _SPAN.fits(query, key, value, causal)
