"""Int8 latents and index keys.

Fused infer attention reads int8 latents only in the NZ format, and with one scale for all. So
latent attention that is not sparse uses the sparse operator too, and selects every run of tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cairn.deferred import once
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import _objections, sparse
from vllm_cairn_ascend._kernels._fused_attention import padded_heads

_BY_TOKEN_AND_HEAD, _BY_TILE = 0, 2
_RUN = 16  # The longest that the operator selects as one.
_MOST_SELECTED = 2048


def _store(x: Tensor, rotary: Tensor, cache: Any) -> None:
    form = cache.form
    if stored := cache.calibration:
        given = stored.scales.flatten(), stored.offsets.flatten()
        codes = torch_npu.npu_quantize(x.flatten(1).contiguous(), *given, torch.qint8)
        scales = stored.scales[:, : form.tiles].expand(len(x), -1)
    else:
        codes, scales = torch_npu.npu_dynamic_quant(x.contiguous().view(len(x), form.tiles, -1))
    cache.put(form.joined(codes.view(x.shape), scales[:, None], rotary))


def _select(query: Tensor, weights: Tensor, cache: Any, _: None, out: Tensor) -> None:
    codes, scales = torch_npu.npu_dynamic_quant(query.contiguous())
    # A token's order does not depend on a common factor, and so the products stay within fp16.
    factors = weights.float() * scales
    factors = (factors / factors.abs().amax(1, keepdim=True).clamp(min=1e-30)).half()
    ends, lengths, table = sparse.shared_rows(cache.index, len(query))
    chosen = torch_npu.npu_quant_lightning_indexer(
        *(codes, cache.keys, factors, torch.ones_like(factors)),
        *(cache.values.view(torch.float16)[..., 0], _BY_TOKEN_AND_HEAD, _BY_TOKEN_AND_HEAD),
        actual_seq_lengths_query=ends,
        actual_seq_lengths_key=lengths,
        block_table=table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=out.shape[1],
        sparse_mode=sparse.CAUSAL,
    )[:, 0]
    sparse.keep_visible(chosen, cache.index, 1, out)


def _takes_selection(
    query: Tensor, weights: Tensor, cache: Any, shortlist: object, out: Tensor
) -> bool:
    return (
        shortlist is None
        and query.shape[1:] in sparse.INDEX_QUERIES
        and out.shape[1] <= _MOST_SELECTED
        and not cache.form.is_packed
        and _has_whole_pages(cache)
    )


def _attend_runs(
    cache: Any,
    rows: Sequence[Tensor],
    runs: Tensor,
    size: int,
    scale: float,
    queries: Sequence[Tensor],
    out: Tensor,
) -> None:
    ends, lengths, table = rows
    query = padded_heads(torch.cat(list(queries), dim=2))
    result = torch_npu.npu_kv_quant_sparse_flash_attention(
        *(query, cache.keys, cache.keys, runs[:, None], scale, _BY_TILE, _BY_TILE),
        block_table=table,
        actual_seq_lengths_query=ends,
        actual_seq_lengths_kv=lengths,
        sparse_block_size=size,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=sparse.CAUSAL,
        attention_mode=sparse.ABSORBED,
    )
    out.copy_(result[:, : out.shape[1]])


def _latent(cache: Any, scale: float, query: Tensor, rotary: Tensor, out: Tensor, _: None) -> None:
    ends, lengths, table = rows = sparse.shared_rows(cache.index, len(query))

    def every_run() -> Tensor:
        seen = sparse.token_rows(ends, lengths, len(query))[1]
        count = table.shape[1] * cache.index.block_size // _RUN
        runs = torch.arange(count, dtype=torch.int32, device=query.device)
        return torch.where(runs * _RUN < seen[:, None], runs, -1)

    runs = once((_latent, cache.index, len(query)), every_run)
    _attend_runs(cache, rows, runs, _RUN, scale, (query, rotary), out)


def _sparse(
    sources: Sequence[Any],
    scale: float,
    _: None,
    query: Tensor,
    rotary: Tensor,
    out: Tensor,
    *__: None,
) -> None:
    cache, chosen = sources[0].cache, sparse.never_empty(sources[0].chosen)
    rows = sparse.shared_rows(cache.index, len(query))
    _attend_runs(cache, rows, chosen, 1, scale, (query, rotary), out)


def _has_whole_pages(cache: Any) -> bool:
    has_every_token = cache.keys.shape[1] == cache.index.block_size
    return has_every_token and all(plane.is_contiguous() for plane in cache.planes)


def _takes_latents(cache: Any, query: Tensor) -> bool:
    form = cache.form
    fits = (form.width, form.rotary_width) == sparse.LATENT_WIDTHS and form.is_packed
    return fits and query.shape[1] <= sparse.MOST_HEADS and _has_whole_pages(cache)


def _takes_sources(
    sources: Sequence[Any], _: float, sinks: object, query: Tensor, rotary: Any, *__: object
) -> bool:
    is_plain = len(sources) == 1 and sinks is None and rotary is not None
    return is_plain and sources[0].chosen is not None and _takes_latents(sources[0].cache, query)


def _to_latent(cache: Any, scale: float, query: Tensor, *others: Any) -> str | None:
    if others[-1] is not None:
        return sparse.NO_SUMS
    return sparse.objection(query, cache)


_OPS = "vllm_cairn_int8_cache.ops"

KERNELS = [
    Kernel(
        f"{_OPS}:int8_store_entries",
        "ascend",
        _store,
        objection=lambda x, *_: _objections.to_dtype(x.dtype),
    ),
    Kernel(
        f"{_OPS}:int8_latent_attention",
        "ascend",
        _latent,
        lambda cache, scale, query, *_: _takes_latents(cache, query),
        _to_latent,
    ),
    Kernel(f"{_OPS}:int8_select_entries", "ascend", _select, _takes_selection, sparse.to_selection),
    Kernel(f"{_OPS}:int8_sparse_attention", "ascend", _sparse, _takes_sources, sparse.to_attention),
]
