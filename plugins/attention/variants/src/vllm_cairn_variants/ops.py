"""The portable definitions of what the variants add to paged attention."""

import torch
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn_paged.ops import paged_attention

__all__ = ["add_sinks", "attention_with_sinks", "capped_attention"]

_QUERIES_AT_ONCE = 128


@Operation
def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """Shrink attention's results in place, as if each softmax had had its head's sink as a score.

    `out` is [tokens, heads, width]. `lse` is fp32, with the log of each softmax's denominator, and
    anything for padding, whose `out` stays finite.
    """
    shares = (lse - sinks).sigmoid().nan_to_num(0.0)
    out.copy_(out * shares[..., None])


@Composite
def attention_with_sinks(
    cache: PagedCache, shape: AttentionShape, query: Tensor, out: Tensor, sinks: Tensor
) -> None:
    """`paged_attention`, and then `add_sinks`."""
    lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    paged_attention(cache, shape, query, out, lse)
    add_sinks(out, lse, sinks)


@Operation
def capped_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """Causal `attention_with_lse` with a query for each key, and a soft cap on the scores."""
    grouped = query.float().unflatten(1, (key.shape[1], -1))
    places, results, sums = torch.arange(len(key), device=key.device), [], []
    for first in range(0, len(query), _QUERIES_AT_ONCE):
        own = slice(first, first + _QUERIES_AT_ONCE)
        scores = torch.einsum("qhgw,khw->hgqk", grouped[own], key.float()) * scale
        scores = (cap * torch.tanh(scores / cap)).masked_fill(
            places > places[own, None], -torch.inf
        )
        results.append(torch.einsum("hgqk,khw->qhgw", scores.softmax(-1), value.float()))
        sums.append(scores.logsumexp(-1).flatten(0, 1).T)
    return torch.cat(results).flatten(1, 2).to(query.dtype), torch.cat(sums)
