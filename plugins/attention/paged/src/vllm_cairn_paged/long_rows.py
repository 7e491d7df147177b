"""Attention for long rows, over their new tokens and then over their cache, a span at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn_paged.ops import attention_with_lse

__all__ = ["attend_long_rows"]

# Spans keep memory from growing with the context.
_SHORTEST_SPAN = 1024


def attend_long_rows(
    cache: PagedCache,
    scale: float,
    query: Tensor,
    new: Sequence[Tensor],
    out: Tensor,
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda key, value: (key, value),
) -> None:
    """Fill those rows' part of `out`. It reads host values, so call it outside a graph.

    `new` is the joined pair that the step wrote to the cache. `expand` makes keys and values of it.
    """
    for row in cache.index.long_rows():
        keys, values = expand(new[0][row.new], new[1][row.new])
        pieces = [
            attention_with_lse(query[piece], keys[:seen], values[:seen], scale, True)
            for piece, seen in row.pieces
        ]
        result, lse = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
        own = slice(row.pieces[0][0].start, row.pieces[-1][0].stop)
        step = max(len(keys), _SHORTEST_SPAN)
        for start in range(0, row.context, step):
            span = cache.index.read(cache, row.number, start, min(start + step, row.context))
            more, more_lse = attention_with_lse(query[own], *expand(*span), scale, False)
            result = result.float().lerp(more.float(), (more_lse - lse).sigmoid()[..., None])
            lse = torch.logaddexp(lse, more_lse)
        out[own] = result
