"""Cache writes, and fused infer attention in the TND layout."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch_npu

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache, PageIndex
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._capture import AclGraphPool, borrowed

BLOCK = 128

# Some CANN releases take 256 as well, and others refuse it.
_WIDTHS = 64, 128, 192
_LARGEST_GROUP = 64
_MOST_ROWS = 4096
_WIDEST_TOKEN = 65535
# The operator wants a mask of this size for any lengths.
_MASK_SIZE = 2048
_CAUSAL, _BAND = 3, 4


def kernels(device: Device) -> list[Kernel]:
    mask = device.upload(np.triu(np.ones((_MASK_SIZE, _MASK_SIZE), np.int8), k=1))

    def paged_attention(
        query: torch.Tensor, cache: PagedCache, shape: AttentionShape, out: torch.Tensor
    ) -> None:
        index, pool = cache.index, AclGraphPool.capturing
        # A graph keeps the most rows that its tokens could be in, so only numbers ever change.
        rows = min(len(query), len(index.lengths)) if pool else len(index.host_lengths)
        query, keys, values = query.contiguous(), cache.keys.flatten(2), cache.values.flatten(2)
        fixed: dict[str, Any] = {
            "atten_mask": mask,
            "block_table": index.blocks[:rows],
            "block_size": BLOCK,
            "input_layout": "TND",
            "num_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "scale": shape.scale,
            **_visibility(shape.window),
        }
        attend = torch_npu.npu_fused_infer_attention_score
        if pool is None:
            out.copy_(attend(query, keys, values, **fixed, **_lengths(index, rows))[0])
            return

        fixed["workspace"] = pool.share(
            torch_npu._npu_fused_infer_attention_score_get_max_workspace(
                query, keys, values, **fixed, **_lengths(index, rows)
            )
        )
        unused_lse = torch.empty(1, dtype=torch.float32, device=query.device)
        fixed["out"] = [borrowed(out), unused_lse]
        kept = borrowed(query)
        pool.record_task(lambda: attend.out(kept, keys, values, **fixed, **_lengths(index, rows)))

    return [
        Kernel("cache_write", "ascend", _cache_write, _takes_write),
        Kernel("paged_attention", "ascend", paged_attention, _takes_attention),
    ]


def _visibility(window: int | None) -> dict[str, int]:
    if window is None:
        return {"sparse_mode": _CAUSAL}
    # A window counts the query's own token, and pre_tokens does not.
    return {"sparse_mode": _BAND, "pre_tokens": window - 1, "next_tokens": 0}


def _lengths(index: PageIndex, rows: int) -> dict[str, list[int]]:
    """Queries are counted cumulatively, and paged keys per row. Rows to spare are empty."""
    ends, spare = index.host_query_starts[1:], rows - len(index.host_lengths)
    # Padding attends to the zeros of block 0. Captures and warm-ups are nothing but padding, and
    # without keys they would show CANN a case that no real step is like.
    spans = zip(index.host_lengths, pairwise(index.host_query_starts), strict=True)
    keys = [length or stop - start for length, (start, stop) in spans]
    return {
        "actual_seq_lengths": ends + ends[-1:] * spare,
        "actual_seq_lengths_kv": keys + [0] * spare,
    }


def _takes_attention(
    query: torch.Tensor, cache: PagedCache, shape: AttentionShape, out: torch.Tensor
) -> bool:
    return (
        query.dtype in (torch.float16, torch.bfloat16)
        and shape.soft_cap is None
        and shape.key_width in _WIDTHS
        and shape.value_width == shape.key_width
        and shape.heads <= _LARGEST_GROUP * shape.kv_heads
        and shape.kv_heads * shape.key_width <= _WIDEST_TOKEN
        and cache.index.block_size == BLOCK
        and len(cache.index.lengths) <= _MOST_ROWS
        and out.is_contiguous()
        and _takes_write(query, query, cache)
    )


def _cache_write(key: torch.Tensor, value: torch.Tensor, cache: PagedCache) -> None:
    torch_npu.npu_scatter_pa_kv_cache(
        key.contiguous(),
        value.contiguous(),
        cache.keys,
        cache.values,
        cache.index.slots[: len(key)],
        cache_mode="Norm",
    )


def _takes_write(key: torch.Tensor, value: torch.Tensor, cache: PagedCache) -> bool:
    alike = key.dtype is value.dtype is cache.keys.dtype
    return alike and cache.keys.is_contiguous() and cache.values.is_contiguous()
