"""The lightning indexer, and latent attention over what it selects. Lengths stay on the device.

What the operators need to know of the rows is the same for all layers, and is made `once` a step.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_cairn.caches import PagedCache
from vllm_cairn.deferred import once
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._blocks import BLOCK
from vllm_cairn_ascend._capture import AclGraphPool
from vllm_cairn_ascend._kernels import _objections
from vllm_cairn_ascend._kernels._fused_attention import padded_heads

INDEX_QUERIES = (32, 128), (64, 128)
_COUNTS = *range(1, 2049), *range(3072, 8193, 1024)
_BLOCKS = range(16, 1025, 16)
LATENT_WIDTHS = 512, 64
MOST_HEADS = 128
NO_SUMS = "the kernel gives no softmax sums, and so needs --decode-context-parallel-size 1"
_LARGEST_TABLE = 1 << 24  # Of block numbers in one call, to bound its memory.
_UNMASKED, CAUSAL, ABSORBED = 0, 3, 2


def rows_of(index: Any, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's end, length and blocks. A graph fixes their number, so the last ones are empty."""
    count = min(tokens, len(index.lengths))
    ends = index.query_starts[1 : count + 1]
    # In int32, because the default of int64 would run on the card's slow control CPU.
    ends = ends.masked_fill((ends >= tokens).int().cumsum(0, dtype=torch.int32) > 0, tokens)
    queries = ends - functional.pad(ends, (1, 0))[:-1]
    # A row needs as many keys as queries, so padding reads block 0.
    return ends, torch.maximum(index.lengths[:count], queries), index.blocks[:count]


def shared_rows(index: Any, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """`rows_of` an index that does not change from layer to layer."""
    return once((rows_of, index, tokens), partial(rows_of, index, tokens))


def token_rows(ends: Tensor, lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's row among `rows_of`, and the keys that it sees."""
    places = torch.arange(tokens, dtype=torch.int32, device=ends.device)
    rows = (places[:, None] >= ends).sum(1)
    return rows, (lengths - ends + 1).index_select(0, rows) + places


def never_empty(chosen: Tensor) -> Tensor:
    """The documentation does not say what a token without any entry gets, so padding gets one."""
    count = chosen.shape[1]
    falling = partial(torch.arange, 0, -count, -1, dtype=torch.int32, device=chosen.device)
    return torch.maximum(chosen, once((never_empty, count), falling))


def keep_visible(chosen: Tensor, index: Any, rate: int, out: Tensor) -> None:
    """The operators select something even for a token that sees nothing."""
    last = once((keep_visible, index, rate), lambda: index.seen[: len(out), None] // rate - 1)
    torch.minimum(chosen, last, out=out)


def _select(query: Tensor, weights: Tensor, cache: PagedCache, _: None, out: Tensor) -> None:
    index, keys, count = cache.index, cache.keys, out.shape[1]
    rate, page = index.block_size // keys.shape[1], keys[0].numel()
    # Other caches may lie between the blocks. The operator takes those for blocks of its own.
    if (apart := keys.stride(0) // page) > 1:
        shape = (len(keys) - 1) * apart + 1, *keys.shape[1:]
        keys = keys.as_strided(shape, (page, shape[3], shape[3], 1))
    if rate == apart == 1:
        chosen = _best(query, weights, keys, shared_rows(index, len(query)), count, CAUSAL)
    else:
        pieces = [
            _best(query[own], weights[own], keys, rows, count, _UNMASKED)
            for own, rows in _rows_by_token(index, len(query), rate, apart)
        ]
        chosen = torch.cat(pieces) if pieces[1:] else pieces[0]
    keep_visible(chosen, index, rate, out)


def _rows_by_token(
    index: Any, tokens: int, rate: int, apart: int
) -> Iterator[tuple[slice, Sequence[Tensor]]]:
    """The causal mask counts in tokens, so for entries each token is a row of its own."""
    longest = -(-max(1, *index.host_lengths) // index.block_size)
    columns = index.blocks.shape[1] if AclGraphPool.capturing else longest

    def rows(own: slice) -> Sequence[Tensor]:
        table = (index.blocks[:tokens, :columns] * apart).index_select(0, index.rows[own])
        ends = torch.arange(1, len(table) + 1, dtype=torch.int32, device=table.device)
        return ends, (index.seen[own] // rate).clamp(min=1), table

    step = max(1, _LARGEST_TABLE // columns)
    for own in (slice(start, min(start + step, tokens)) for start in range(0, tokens, step)):
        key = _rows_by_token, index, rate, apart
        yield own, rows(own) if step < tokens else once(key, partial(rows, own))


def _best(
    query: Tensor, weights: Tensor, keys: Tensor, rows: Sequence[Tensor], count: int, mask: int
) -> Tensor:
    ends, lengths, table = rows
    chosen: Tensor = torch_npu.npu_lightning_indexer(
        *(query.contiguous(), keys, weights.contiguous()),
        actual_seq_lengths_query=ends,
        actual_seq_lengths_key=lengths,
        block_table=table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=count,
        sparse_mode=mask,
    )[0]
    return chosen[:, 0]


def _takes_selection(
    query: Tensor, weights: Tensor, cache: PagedCache, shortlist: object, out: Tensor
) -> bool:
    keys = cache.keys
    return (
        shortlist is None
        and query.dtype is weights.dtype is keys.dtype
        and query.shape[1:] in INDEX_QUERIES
        and out.shape[1] in _COUNTS
        and BLOCK * keys.shape[1] // cache.index.block_size in _BLOCKS
        and keys[0].is_contiguous()
        and keys.stride(0) % keys[0].numel() == 0
    )


def _attend(
    sources: Sequence[Any],
    scale: float,
    _: None,
    query: Tensor,
    rotary: Tensor,
    out: Tensor,
    *__: None,
) -> None:
    cache, chosen, heads = sources[0].cache, sources[0].chosen, query.shape[1]
    query, rotary = padded_heads(query), padded_heads(rotary)
    ends, lengths, table = shared_rows(cache.index, len(query))
    result = torch_npu.npu_sparse_flash_attention(
        *(query.contiguous(), cache.keys, cache.keys, never_empty(chosen)[:, None], scale),
        block_table=table,
        actual_seq_lengths_query=ends,
        actual_seq_lengths_kv=lengths,
        query_rope=rotary.contiguous(),
        key_rope=cache.values,
        sparse_block_size=1,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=CAUSAL,
        attention_mode=ABSORBED,
    )[0]
    out.copy_(result[:, :heads])


def _takes_attention(
    sources: Sequence[Any], _: float, sinks: object, query: Tensor, rotary: Any, *__: object
) -> bool:
    """DeepSeek V3.2's form. The wheel has none for a window beside compressed entries."""
    cache = sources[0].cache
    return (
        (len(sources), sinks, rotary is None, sources[0].chosen is None) == (1, None, False, False)
        and (query.shape[2], rotary.shape[2]) == LATENT_WIDTHS
        and query.shape[1] <= MOST_HEADS
        and cache.keys.shape[1] == cache.index.block_size
        and cache.keys.is_contiguous()
        and cache.values.is_contiguous()
    )


def objection(query: Tensor, cache: PagedCache) -> str | None:
    if cache.keys.shape[1] not in _BLOCKS:
        size = cache.index.block_size
        return f"blocks hold {size} tokens, and the kernel needs --block-size {BLOCK}"
    return _objections.to_dtype(query.dtype)


def to_selection(query: Tensor, weights: Tensor, cache: PagedCache, *_: object) -> str | None:
    return objection(query, cache)


def to_attention(sources: Sequence[Any], *others: Any) -> str | None:
    if others[5:] and others[5] is not None:
        return NO_SUMS
    return objection(others[2], sources[0].cache)


KERNELS = [
    Kernel(
        "vllm_cairn_sparse.ops:select_entries", "ascend", _select, _takes_selection, to_selection
    ),
    Kernel(
        "vllm_cairn_sparse.ops:sparse_attention", "ascend", _attend, _takes_attention, to_attention
    ),
]
