"""Clearing and copying recurrent states, in one launch for each part of all layers."""

from collections.abc import Sequence

import numpy as np
import triton.language as tl
from torch import Tensor
from triton import cdiv

from vllm_cairn.device import Device
from vllm_cairn_ascend_triton._kernels._recurrent_parts import FLOATS
from vllm_cairn_ascend_triton._launching import kernel, offer, on_vector_cores

_TILE = 16384


@kernel(lambda a: int((a.moves[: a.count] > 0).sum()) * a.part[0].nbytes)
def move_states(
    part: tl.tensor,
    moves: tl.tensor,
    count: int,
    layers: int,
    size: int,
    block_stride: int,
    layer_stride: int,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(size, TILE)
    for item in range(tl.program_id(0), count * layers * tiles, tl.num_programs(0)):
        move, places = (
            moves + item // (layers * tiles) * 2,
            item % tiles * TILE + tl.arange(0, TILE),
        )
        source, target = tl.load(move).to(tl.int64), tl.load(move + 1).to(tl.int64)
        layer = part + (item // tiles % layers).to(tl.int64) * layer_stride
        if source > 0:
            state = tl.load(layer + source * block_stride + places, places < size)
            tl.store(layer + target * block_stride + places, state, places < size)
        else:
            zeros = tl.zeros([TILE], part.dtype.element_ty)
            tl.store(layer + target * block_stride + places, zeros, places < size)


def _move(memory: Sequence[Tensor], moves: Sequence[tuple[int, int]], device: Device) -> None:
    table = device.upload(np.array(moves or [(0, 0)], np.int32))
    for part in memory:
        layers, size = part.shape[1], part[0, 0].numel()
        grid = on_vector_cores(len(moves) * layers * cdiv(size, _TILE))
        move_states[grid](part, table, len(moves), layers, size, *part.stride()[:2], _TILE)


def _takes(memory: Sequence[Tensor], *_: object) -> bool:
    return all(part.dtype in FLOATS and part[0, 0].is_contiguous() for part in memory)


KERNELS = [offer("vllm_cairn_mamba.states:move_states", _move, _takes)]
