"""Launching fused infer attention in the TND layout, eagerly or as a task of a graph."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_cairn.caches import PagedCache
from vllm_cairn.device import Device
from vllm_cairn.indexes import PageIndex
from vllm_cairn_ascend._blocks import BLOCK
from vllm_cairn_ascend._capture import AclGraphPool, borrowed
from vllm_cairn_ascend._kernels import _objections

_MOST_ROWS = 4096
# The operator wants a mask of this size for any lengths.
_MASK_SIZE = 2048
_CAUSAL, _BAND = 3, 4
# Only the second version takes sinks.
_SECOND_NAMES = {
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
}

_masks: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def causal_mask(device: Device) -> Tensor:
    """The same for all of a device's kernels, for as long as one of them holds it."""
    if (mask := _masks.get(id(device))) is None:
        hidden = np.triu(np.ones((_MASK_SIZE, _MASK_SIZE), np.int8), k=1)
        mask = _masks[id(device)] = device.upload(hidden)
    return mask


def visibility(mask: Tensor, window: int | None = None, causal: bool = True) -> dict[str, Any]:
    """The arguments that hide the keys beyond a `window`, and later ones if it is `causal`."""
    if window is None:
        return {"atten_mask": mask, "sparse_mode": _CAUSAL} if causal else {}
    # A window counts the query's own token, and pre_tokens does not.
    band = {"pre_tokens": window - 1, "next_tokens": 0 if causal else window - 1}
    return {"atten_mask": mask, "sparse_mode": _BAND, **band}


def takes_pages(query: Tensor, cache: PagedCache) -> bool:
    contiguous = cache.keys.is_contiguous() and cache.values.is_contiguous()
    return contiguous and query.dtype is cache.keys.dtype


def objection_to_pages(cache: PagedCache, _: object, query: Tensor, *__: object) -> str | None:
    if (rows := _rows(cache.index, len(query))) > _MOST_ROWS:
        return f"a step has {rows} rows, and the kernel takes {_MOST_ROWS}, so lower --max-num-seqs"
    return _objections.to_dtype(query.dtype) or _objections.to_block_size(cache.index.block_size)


def _rows(index: PageIndex, tokens: int) -> int:
    if AclGraphPool.capturing:  # The most that its tokens could be in, so only numbers change.
        return min(tokens, len(index.lengths))
    return bisect_left(index.host_query_starts, tokens)


def attend_pages(
    index: PageIndex, out: Tensor, lse: Tensor | None, query: Tensor, **arguments: Any
) -> None:
    """Fill the contiguous results, for the step's first rows or for all."""
    rows = _rows(index, len(query))
    inputs = query.contiguous(), arguments.pop("key"), arguments.pop("value")
    fixed: dict[str, Any] = arguments | {
        "block_table": index.blocks[:rows],
        "block_size": BLOCK,
        "input_layout": "TND",
        "num_heads": query.shape[1],
    }
    sums = None if lse is None else lse[..., None]
    launch(inputs, fixed, lambda: _lengths(index, rows), out, sums)


def launch(
    inputs: Sequence[Tensor],
    fixed: dict[str, Any],
    lengths: Callable[[], dict[str, list[int]]],
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """`lengths` gives the arguments that a graph must be given anew for each replay."""
    attend, pool = torch_npu.npu_fused_infer_attention_score, AclGraphPool.capturing
    measure, names = torch_npu._npu_fused_infer_attention_score_get_max_workspace, {}
    if "learnable_sink" in fixed:
        attend, names = torch_npu.npu_fused_infer_attention_score_v2, _SECOND_NAMES
        measure = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace
    fixed = fixed | {"softmax_lse_flag": lse is not None}

    def arguments() -> dict[str, Any]:
        return {names.get(name, name): value for name, value in (fixed | lengths()).items()}

    if pool is None:
        result, sums = attend(*inputs, **arguments())
        out.copy_(result)
        if lse is not None:
            lse.copy_(sums)
        return

    workspace = measure(*inputs, **arguments())
    kept = [borrowed(each) for each in inputs]
    fixed = {name: borrowed(x) if isinstance(x, Tensor) else x for name, x in fixed.items()}
    sums = out.new_empty(1, dtype=torch.float32) if lse is None else borrowed(lse)
    fixed |= {"workspace": pool.share(workspace), "out": [borrowed(out), sums]}
    pool.record_task(lambda: attend.out(*kept, **arguments()))


def _lengths(index: PageIndex, rows: int) -> dict[str, list[int]]:
    """Queries are counted cumulatively, and paged keys per row. Rows to spare are empty."""
    ends, spare = index.host_query_starts[1:], rows - len(index.host_lengths)
    # Padding attends to block 0. Captures and warm-ups are nothing but padding, and without keys
    # they would show CANN a case that no real step is like.
    spans = zip(index.host_lengths, pairwise(index.host_query_starts), strict=True)
    keys = [length or stop - start for length, (start, stop) in spans]
    return {
        "actual_seq_lengths": ends[:rows] + ends[-1:] * spare,
        "actual_seq_lengths_kv": keys[:rows] + [0] * spare,
    }


def padded_heads(x: Tensor) -> Tensor:
    """The operators for latents take only a power of two of heads."""
    extra = (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]
    return functional.pad(x, (0, 0, 0, extra)) if extra else x
