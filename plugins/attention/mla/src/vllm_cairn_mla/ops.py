"""The portable definitions of latent attention. Tensors are [tokens, heads, width].

The cache has one head. Its keys are each token's latent, and its values the token's rotary key.
"""

from __future__ import annotations

from itertools import pairwise

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.caches import PagedCache
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn.ops import Weight, linear, rms_norm, rope
from vllm_cairn_paged.coding import CacheOperation
from vllm_cairn_paged.ops import attention_with_lse, cache_write

__all__ = [
    "Projections",
    "fuse_projections",
    "latent_attention",
    "pack_heads",
    "per_head",
    "preprocess",
]


@Operation
def pack_heads(stack: Tensor) -> Weight:
    """Store [heads, rows, columns] matrices for `per_head`."""
    return Weight(stack.contiguous(), stack.shape[1], stack.shape[2], stack.dtype)


@Operation
def per_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    """Multiply each head of `x` by its own matrix."""
    out.copy_(torch.bmm(x.transpose(0, 1), weight.data.mT).transpose(0, 1))


@CacheOperation
def latent_attention(
    cache: PagedCache, scale: float, query: Tensor, rotary: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    """Fill `out` with each query's weighted mean of its row's latents.

    A score is `query` times a latent plus `rotary` times a rotary key. The rest is as in
    `paged_attention`.
    """
    outside_graph(_attend_rows, cache, scale, query, rotary, out, lse)


def _attend_rows(
    cache: PagedCache, scale: float, query: Tensor, rotary: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    index, queries = cache.index, torch.cat([query, rotary], dim=-1)
    for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
        if start >= len(query):
            break
        if length := index.host_lengths[row]:
            latents, keys = cache.held(row, 0, length)
            both = torch.cat([latents, keys], dim=-1)
            result = attention_with_lse.portable(queries[start:stop], both, latents, scale, True)
            out[start:stop] = result[0]
            if lse is not None:
                lse[start:stop] = result[1]
        else:
            out[start:stop] = 0


@attrs.frozen
class Projections:
    """All that lies between a hidden state and its absorbed query, for a device to fuse.

    The matrices are [outputs, inputs]. `key_up` is [heads, width without rotation, latent width].
    `angles` is as for `rope`, with adjacent pairs. Any other `format` is a device's own.
    """

    query_down: Tensor
    query_scale: Tensor
    query_up: Tensor
    latent_down: Tensor
    latent_scale: Tensor
    key_up: Tensor
    angles: Tensor
    epsilon: float
    format: str = "plain"

    def product(self, x: Tensor, matrix: Tensor) -> Tensor:
        """`x` times one of the three matrices, in whichever `format`."""
        rows, columns = matrix.shape
        return linear(x, Weight(matrix, rows, columns, matrix.dtype, self.format), None, x.dtype)


@Composite
def fuse_projections(projections: Projections) -> Projections | None:
    """`projections` as a kernel of `preprocess` wants them, or None if no kernel takes them."""
    return None


@Operation
def preprocess(
    hidden: Tensor, positions: Tensor, projections: Projections, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    """Cache each token's latent and rotary key, and return the queries for `latent_attention`.

    What is rotated comes out as `unpaired` leaves it.
    """
    p, (heads, plain, rank) = projections, projections.key_up.shape
    narrow = rms_norm(functional.linear(hidden, p.query_down), p.query_scale, p.epsilon)
    query = functional.linear(narrow, p.query_up).unflatten(1, (heads, -1))
    compressed = functional.linear(hidden, p.latent_down)[:, None]
    rotary, key = (
        unpaired(rope(x, positions, p.angles, True))
        for x in (query[..., plain:], compressed[..., rank:])
    )
    cache_write(rms_norm(compressed[..., :rank], p.latent_scale, p.epsilon), key, cache)
    return torch.bmm(query[..., :plain].transpose(0, 1), p.key_up).transpose(0, 1), rotary


def unpaired(x: Tensor) -> Tensor:
    """The even channels, and then the odd ones."""
    return torch.unflatten(x, -1, (-1, 2)).transpose(-1, -2).flatten(-2)
