"""What `cairn check` runs."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_deepseek_v4 import ops
from vllm_cairn_sparse.examples import MIXED, filled_cache

Run = Callable[[], Tensor]
_TOKENS, _STREAMS, _WIDTH = 19, 4, 1000
_WEIGHTS = _STREAMS * (2 + _STREAMS)


def _weigh(count: int, device: Device) -> Run:
    streams, projected = noise(device, _TOKENS, _STREAMS, _WIDTH), noise(device, _TOKENS, count)
    scales, biases = noise(device, 2, count).float()
    mixing = ops.Mixing(scales, biases, 3, 1e-6, 1e-2)
    return partial(ops.stream_weights, 2 * streams, projected.float(), mixing)


def _read(device: Device) -> Run:
    weights = noise(device, _TOKENS, _WEIGHTS).float()
    return partial(ops.read_streams, noise(device, _TOKENS, _STREAMS, _WIDTH), weights)


def _write(device: Device) -> Run:
    streams, update = noise(device, _TOKENS, _STREAMS, _WIDTH), noise(device, _TOKENS, _WIDTH)
    return partial(ops.write_streams, streams, update, noise(device, _TOKENS, _WEIGHTS).float())


def _gate(device: Device) -> Run:
    return partial(ops.limited_gate, 2 * noise(device, _TOKENS, 2 * _WIDTH), 1.5)


def _turn(earlier: int, undo: bool, device: Device) -> Run:
    x, angles = noise(device, _TOKENS, 6, 128), noise(device, 100, 64).float().clamp(-1, 1)
    positions = device.upload(np.arange(_TOKENS) * 2)

    def run() -> Tensor:
        ops.turn_ends(turned := x.clone(), positions, angles, earlier, undo)
        return turned

    return run


def _pool(rate: int, overlaps: bool, device: Device) -> Run:
    wide = 100 * (1 + overlaps)
    states, tokens = filled_cache(device, MIXED, 2 * wide)
    biases, out = noise(device, rate, wide).float(), noise(device, tokens, 1, 100)

    def run() -> Tensor:
        ops.pool_states(states, biases, overlaps, out)
        return out

    return run


EXAMPLES = [
    Example("stream_weights", "of a sublayer", partial(_weigh, _WEIGHTS)),
    Example("stream_weights", "before the head", partial(_weigh, _STREAMS)),
    Example("read_streams", f"width {_WIDTH}", _read),
    Example("write_streams", f"width {_WIDTH}", _write),
    Example("limited_gate", f"width {_WIDTH}", _gate),
    Example("turn_ends", "at a run's start", partial(_turn, 3, False)),
    Example("turn_ends", "undone", partial(_turn, 0, True)),
    Example("pool_states", "overlapping runs of 4", partial(_pool, 4, True)),
    Example("pool_states", "runs of 128", partial(_pool, 128, False)),
]
