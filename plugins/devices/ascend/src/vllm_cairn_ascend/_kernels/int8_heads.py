"""An int8 cache of keys and values.

Fused infer attention reads it only for one query in each row. So each token of a short row is a
row of its own, and a long row attends to its cache in floats, which are made a span at a time.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cairn.attention import AttentionShape
from vllm_cairn.capture import outside_graph
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn.step import SHORT_ROW
from vllm_cairn_ascend._blocks import BLOCK
from vllm_cairn_ascend._kernels import _fused_attention, _objections
from vllm_cairn_ascend._kernels.attention import takes_shape
from vllm_cairn_ascend._kernels.sparse import rows_of, token_rows

_BY_CHANNEL, _BY_PAGED_TOKEN_AND_HEAD = 0, 5
_MOST_HEADS = 256
_MOST_KEYS = 262144
# Spans keep memory from growing with the context.
_SHORTEST_SPAN = 1024


def kernels(device: Device) -> list[Kernel]:
    attend = partial(_attend, _fused_attention.causal_mask(device))
    to_attention = partial(_objection_to_attention, device.settings.max_length)
    ops = "vllm_cairn_int8_cache.ops"
    return [
        Kernel(f"{ops}:int8_cache_write", "ascend", _write, _takes_write, _objection_to_write),
        Kernel(f"{ops}:int8_paged_attention", "ascend", attend, _takes_attention, to_attention),
    ]


def _write(key: Tensor, value: Tensor, cache: Any) -> None:
    slots, (_, size, heads, _) = cache.index.slots[: len(key)], cache.keys.shape
    if isinstance(cache.key_scales, Tensor):
        live = slots.long().clamp(min=0)  # Padding goes to block 0.
        first = live // size * (heads * size) + live % size
        places = first[:, None] + torch.arange(0, heads * size, size, device=key.device)
    codes = []
    for x, (_, scales) in zip((key, value), cache.planes, strict=True):
        if isinstance(scales, Tensor):
            rounded, own = torch_npu.npu_dynamic_quant(x.contiguous())
            _by_head(scales).view(-1)[places] = own
        else:
            given = scales.scales.flatten(), scales.offsets.flatten()
            rounded = torch_npu.npu_quantize(x.flatten(1).contiguous(), *given, torch.qint8)
        codes.append(rounded.view(x.shape))
    torch_npu.npu_scatter_pa_kv_cache(*codes, cache.keys, cache.values, slots, cache_mode="Norm")


def _by_head(scales: Tensor) -> Tensor:
    """[blocks, heads, tokens]."""
    return scales[..., 0].mT


def _is_contiguous(cache: Any) -> bool:
    scales = (_by_head(each) for _, each in cache.planes if isinstance(each, Tensor))
    return all(each.is_contiguous() for each in (cache.keys, cache.values, *scales))


def _takes_write(key: Tensor, value: Tensor, cache: Any) -> bool:
    return _is_contiguous(cache)


def _objection_to_write(key: Tensor, *_: object) -> str | None:
    return _objections.to_dtype(key.dtype)


def _attend(
    mask: Tensor, cache: Any, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    index = cache.index
    if len(query) <= index.host_query_starts[index.short_rows(SHORT_ROW)]:
        _attend_tokens(cache, shape, query, out, lse)
    else:
        outside_graph(_attend_rows, mask, cache, shape, query, out, lse)


def _attend_tokens(
    cache: Any, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    index, tokens = cache.index, len(query)
    fixed = _scales(cache) | {
        "block_table": index.blocks[:tokens],
        "block_size": BLOCK,
        "input_layout": "BSND",
        "num_heads": query.shape[1],
        "num_key_value_heads": shape.kv_heads,
        "scale": shape.scale,
    }
    if index.longest_row > 1 or shape.window or tokens > len(index.blocks):
        ends, lengths, table = rows_of(index, tokens)
        rows, seen = token_rows(ends, lengths, tokens)
        fixed["block_table"] = table.index_select(0, rows)
        if shape.window:
            keys = torch.arange(table.shape[1] * BLOCK, dtype=torch.int32, device=query.device)
            fixed["atten_mask"] = (keys < seen[:, None] - shape.window)[:, None, None]

    def lengths_now() -> dict[str, list[int]]:
        spans = zip(index.host_lengths, pairwise(index.host_query_starts), strict=True)
        # Padding attends to block 0, as it does with a cache in floats.
        seen = [
            (length or stop - start) - later
            for length, (start, stop) in spans
            for later in reversed(range(stop - start))
        ]
        return {"actual_seq_lengths_kv": seen[:tokens]}

    inputs = query.contiguous()[:, None], cache.keys.flatten(2), cache.values.flatten(2)
    sums = None if lse is None else lse[..., None, None]
    _fused_attention.launch(inputs, fixed, lengths_now, out[:, None], sums)


def _scales(cache: Any) -> dict[str, Any]:
    if isinstance(cache.key_scales, Tensor):
        mode, planes = _BY_PAGED_TOKEN_AND_HEAD, [(_by_head(s), None) for _, s in cache.planes]
    else:
        mode, planes = _BY_CHANNEL, [each.for_reading for _, each in cache.planes]
    has_offsets = any(offsets is not None for _, offsets in planes)
    given: dict[str, Any] = {}
    for side, (scales, offsets) in zip(("key", "value"), planes, strict=True):
        given[f"{side}_antiquant_mode"] = mode
        given[f"{side}_antiquant_scale"] = scales[None] if mode == _BY_CHANNEL else scales
        if has_offsets:  # Both or neither.
            own = torch.zeros_like(scales) if offsets is None else offsets
            given[f"{side}_antiquant_offset"] = own[None]
    return given


def _attend_rows(
    mask: Tensor, cache: Any, shape: AttentionShape, query: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    index = cache.index
    short = index.short_rows(SHORT_ROW)
    if tokens := index.host_query_starts[short]:
        sums = None if lse is None else lse[:tokens]
        _attend_tokens(cache, shape, query[:tokens], out[:tokens], sums)
    for row, (start, stop) in enumerate(pairwise(index.host_query_starts)):
        if row >= short and start < len(query):
            length = index.host_lengths[row] or stop - start
            out[start:stop], sums = _long_row(mask, cache, shape, query[start:stop], row, length)
            if lse is not None:
                lse[start:stop] = sums[..., 0]


def _long_row(
    mask: Tensor, cache: Any, shape: AttentionShape, query: Tensor, row: int, length: int
) -> tuple[Tensor, Tensor]:
    def over(start: int, stop: int, **visibility: Any) -> tuple[Tensor, Tensor]:
        result, sums = torch_npu.npu_fused_infer_attention_score(
            *(x.contiguous() for x in (query, *cache.held(row, start, stop))),
            actual_seq_lengths=[len(query)],
            actual_seq_lengths_kv=[stop - start],
            input_layout="TND",
            num_heads=query.shape[1],
            num_key_value_heads=shape.kv_heads,
            scale=shape.scale,
            softmax_lse_flag=True,
            **visibility,
        )
        return result, sums

    context, causal = length - len(query), _fused_attention.visibility(mask, shape.window)
    if shape.window:
        return over(max(0, context + 1 - shape.window), length, **causal)
    result, lse = over(context, length, **causal)
    step = max(len(query), _SHORTEST_SPAN)
    for start in range(0, context, step):
        more, more_lse = over(start, min(start + step, context))
        result = result.float().lerp(more.float(), (more_lse - lse).sigmoid())
        lse = torch.logaddexp(lse, more_lse)
    return result, lse


def _takes_attention(
    cache: Any, shape: AttentionShape, query: Tensor, out: Tensor, _: object
) -> bool:
    fits = takes_shape(shape, query, out) and shape.causal and query.shape[1] <= _MOST_HEADS
    return fits and _is_contiguous(cache)


def _objection_to_attention(
    longest: int, cache: Any, _: object, query: Tensor, *__: object
) -> str | None:
    if longest > _MOST_KEYS:
        return f"the kernel for an int8 cache needs a --max-model-len of at most {_MOST_KEYS}"
    return _objections.to_dtype(query.dtype) or _objections.to_block_size(cache.index.block_size)
