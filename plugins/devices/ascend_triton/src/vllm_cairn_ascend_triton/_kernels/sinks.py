"""Attention sinks, applied to a result by its log-sum-exp, for heads of any width."""

import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_cairn_ascend_triton._kernels._entry_parts import TILE
from vllm_cairn_ascend_triton._launching import kernel, offer, on_vector_cores


@kernel(moves=lambda given: 2 * given.out.nbytes + given.lse.nbytes + given.sinks.nbytes)
def add_sinks(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    tokens: int,
    heads: int,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    some, channels, pieces = tl.arange(0, HEADS), tl.arange(0, CHANNELS), tl.cdiv(heads, HEADS)
    for item in range(tl.program_id(0), tokens * pieces, tl.num_programs(0)):
        first = item % pieces * HEADS
        live, start = some < heads - first, (item // pieces).to(tl.int64) * heads + first
        sink = tl.load(sinks + first + some, live, 0.0).to(tl.float32)
        shares = 1 / (1 + tl.exp(sink - tl.load(lse + start + some, live, 0.0)))
        shares = tl.where(shares == shares, shares, 0.0)  # Padding's sums can be anything.
        own = out + start * WIDTH + some[:, None] * WIDTH + channels[None, :]
        inside = live[:, None] & (channels < WIDTH)[None, :]
        tl.store(own, tl.load(own, inside, 0.0).to(tl.float32) * shares[:, None], inside)


def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    tokens, heads, width = out.shape
    channels = next_power_of_2(width)
    some = min(next_power_of_2(heads), TILE // channels)
    add_sinks[on_vector_cores(tokens * cdiv(heads, some))](
        out, lse, sinks, tokens, heads, width, some, channels
    )


def _takes_sinks(*tensors: Tensor) -> bool:
    return all(x.is_contiguous() for x in tensors) and tensors[0].shape[2] <= TILE


KERNELS = [offer("vllm_cairn_variants.ops:add_sinks", _add_sinks, _takes_sinks)]
