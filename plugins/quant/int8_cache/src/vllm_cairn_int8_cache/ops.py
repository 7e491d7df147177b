"""The operations on an int8 cache. Each has the arguments of its namesake for floats.

Those that read are their namesakes' definitions, over what the cache decodes. Only a model with
latent or sparse attention reaches the last three, so only then are those plugins imported.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.kernels import Operation
from vllm_cairn_paged.ops import paged_attention

if TYPE_CHECKING:
    from vllm_cairn_int8_cache.caches import Int8Entries, Int8Heads

__all__ = [
    "int8_cache_write",
    "int8_latent_attention",
    "int8_paged_attention",
    "int8_select_entries",
    "int8_sparse_attention",
    "int8_store_entries",
]


@Operation
def int8_cache_write(key: Tensor, value: Tensor, cache: Int8Heads) -> None:
    """Round and store each token's key and value. Padding may go to block 0, or nowhere."""
    slots, size = cache.index.slots[: len(key)].long().clamp(min=0), cache.index.block_size
    cache.store(key, value, slots // size, slots % size)


@Operation
def int8_paged_attention(
    cache: Int8Heads, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    """`paged_attention` over int8 keys and values."""
    paged_attention.portable(cache, shape, query, out, lse)


@Operation
def int8_store_entries(x: Tensor, rotary: Tensor, cache: Int8Entries) -> None:
    """Round and store the vector of each token that completes an entry, beside its rotary key."""
    cache.put(cache.encode(x, rotary))


@Operation
def int8_latent_attention(
    cache: Int8Entries, scale: float, query: Tensor, rotary: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    """`latent_attention` over int8 latents."""
    from vllm_cairn_mla.ops import latent_attention

    latent_attention.portable(cache, scale, query, rotary, out, lse)


@Operation
def int8_select_entries(
    query: Tensor, weights: Tensor, cache: Int8Entries, shortlist: Any, out: Tensor
) -> None:
    """`select_entries` over int8 keys. A kernel may round each head's query in the same way."""
    from vllm_cairn_sparse.ops import select_entries

    select_entries.portable(query, weights, cache, shortlist, out)


@Operation
def int8_sparse_attention(
    sources: Sequence[Any],
    scale: float,
    sinks: Tensor | None,
    query: Tensor,
    rotary: Tensor | None,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    """`sparse_attention` over sources of which some or all are int8."""
    from vllm_cairn_sparse.ops import sparse_attention

    sparse_attention.portable(sources, scale, sinks, query, rotary, out, lse)
