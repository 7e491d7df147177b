"""Latent attention: absorbed over the cache, and expanded over a span of tokens."""

import torch
from torch import Tensor

from vllm_cairn.caches import CacheShape, PagedCache, lay_out_pages
from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_cpu._kernels import _panels
from vllm_cairn_cpu._kernels.attention import BLOCK, cache_layout, pages, takes
from vllm_cairn_cpu._native import DTYPES, Library, heads


def kernels(library: Library) -> list[Kernel]:
    def per_head(x: Tensor, weight: Weight, out: Tensor) -> None:
        x = _panels.by_rows(x)
        product = _panels.product(x, weight, None, out, out.stride(0))
        library.launch("per_head", *product, *x.shape[:2], x.stride(1), out.stride(1))

    def latent_attention(
        cache: PagedCache,
        scale: float,
        query: Tensor,
        rotary: Tensor,
        out: Tensor,
        mass: Tensor | None,
    ) -> None:
        index = cache.index
        library.launch(
            "latent_attention",
            *(*pages(cache.keys, cache.values), *heads(query), *heads(rotary), *heads(out)),
            *(index.blocks, index.blocks.stride(0), index.query_starts, index.lengths),
            *(*query.shape[:2], float(scale), mass),
        )

    def span_attention(
        query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Paged attention, over a cache that lasts for this call."""
        shape = CacheShape(key.shape[1], key.shape[2], value.shape[2], key.dtype)
        memory = torch.empty(-(-len(key) // BLOCK), BLOCK * shape.token_bytes, dtype=torch.uint8)
        cache = pages(*lay_out_pages(memory, shape, cache_layout(shape, BLOCK), BLOCK))
        in_order = torch.arange(len(key), dtype=torch.int32)
        library.launch("cache_write", *cache, *heads(key), *heads(value), in_order, len(key))

        out = torch.empty(*query.shape[:2], shape.value_width, dtype=query.dtype)
        mass = torch.empty(query.shape[:2], dtype=torch.float32)
        row = torch.tensor([0, len(query), len(key)], dtype=torch.int32)
        library.launch(
            "attention",
            *(*cache, *heads(query), *heads(out), in_order, 0, row, row[2:]),
            *(len(query), query.shape[1] // shape.heads, 0, float(scale), 0.0, causal, mass),
        )
        return out, mass

    return [
        Kernel("pack_heads", "cpu", lambda s: _panels.pack(s, library.lanes), _panels.can_pack),
        Kernel("per_head", "cpu", per_head, _panels.is_packed),
        Kernel("latent_attention", "cpu", latent_attention, lambda c, s, q, r, *_: takes(c, q, r)),
        Kernel("span_attention", "cpu", span_attention, _takes_span),
    ]


def _takes_span(query: Tensor, key: Tensor, value: Tensor, *_: object) -> bool:
    return query.dtype in DTYPES and all(
        x.dtype is query.dtype and x.stride(2) == 1 and x.shape[2] % BLOCK == 0
        for x in (query, key, value)
    )
