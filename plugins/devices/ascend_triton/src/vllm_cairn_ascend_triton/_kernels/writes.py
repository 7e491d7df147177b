"""Caching keys and values that lie among a projection's other outputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn_ascend_triton._launching import kernel, offer, on_vector_cores

_WIDEST = 8192


@kernel(lambda a: 2 * (a.key.nbytes + a.value.nbytes) + 4 * a.tokens)
def cache_write(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    tokens: int,
    key_stride: int,
    value_stride: int,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    in_key, in_value = columns < KEY, columns < VALUE
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        slot, row = tl.load(slots + token).to(tl.int64), token.to(tl.int64)
        if slot >= 0:
            new_key = tl.load(key + row * key_stride + columns, in_key)
            tl.store(keys + slot * KEY + columns, new_key, in_key)
            new_value = tl.load(value + row * value_stride + columns, in_value)
            tl.store(values + slot * VALUE + columns, new_value, in_value)


def _write(key: Tensor, value: Tensor, cache: Any) -> None:
    widths = key[0].numel(), value[0].numel()
    cache_write[on_vector_cores(len(key))](
        *(key, value, cache.keys, cache.values, cache.index.slots, len(key)),
        *(key.stride(0), value.stride(0), *widths, triton.next_power_of_2(max(widths))),
    )


def _takes(key: Tensor, value: Tensor, cache: Any) -> bool:
    """Only what torch_npu's operator would have to copy first."""
    if key.is_contiguous() and value.is_contiguous():
        return False
    parts = key[0], value[0], cache.keys, cache.values
    fits = all(0 < each.numel() <= _WIDEST for each in parts[:2])
    is_half = key.dtype in (torch.float16, torch.bfloat16)
    return fits and is_half and all(x.is_contiguous() and x.dtype is key.dtype for x in parts)


KERNELS = [offer("vllm_cairn_paged.ops:cache_write", _write, _takes)]
