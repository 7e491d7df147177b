"""What a start-up trial runs, and `cairn check` at V4's widths."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn.kernels import Operation
from vllm_cairn.ops import Weight, pack_weight
from vllm_cairn_deepseek_v4 import ops
from vllm_cairn_sparse.entries import compress_ratio_of
from vllm_cairn_sparse.examples import MIXED, filled_cache, filled_source
from vllm_cairn_sparse.ops import Source

Run = Callable[[], Tensor]
_TOKENS, _WEIGHTS, _SPAN = 19, 24, 64
_STREAMS = 4, 4096
_ODD = 4, 1000
_CHOSEN, _WINDOW = 24, 128
_STEPS = {"decode": ((200, 1), (0, 1), (127, 1)), "mixed": ((200, 1), (0, 9), (120, 13))}


def _norm(device: Device, width: int, biased: bool) -> ops.Norm:
    return ops.Norm(1 + noise(device, width) / 4, 1e-6, noise(device, width) if biased else None)


def _finish(device: Device, tokens: int, width: int, span: int, biased: bool) -> ops.Finish:
    angles = noise(device, 2 * tokens, span).float().clamp(-1, 1)
    return ops.Finish(_norm(device, width, biased), device.upload(np.arange(tokens) * 2), angles)


def _finish_like(finish: ops.Finish) -> dict[str, Any]:
    return {"span": finish.angles.shape[1], "biased": finish.norm.bias is not None}


def _mixing(device: Device, count: int, rounds: int) -> ops.Mixing:
    scales, biases = noise(device, 2, count).float()
    return ops.Mixing(scales, biases, rounds, 1e-6, 1e-2)


def _weights(device: Device, count: int) -> Run:
    streams, projected = noise(device, _TOKENS, *_ODD), noise(device, _TOKENS, count)
    return partial(ops.stream_weights, 2 * streams, projected.float(), _mixing(device, count, 3))


def _weigh(
    device: Device, streams: Sequence[int] = _STREAMS, count: int = _WEIGHTS, rounds: int = 20
) -> Run:
    x, size = 2 * noise(device, _TOKENS, *streams), streams[0] * streams[1]
    projection = pack_weight(noise(device, count, size).float() / size**0.5, False)
    return partial(ops.weigh_streams, x, projection, _mixing(device, count, rounds))


def _weigh_like(streams: Tensor, projection: Weight, mixing: ops.Mixing) -> dict[str, Any]:
    return _streams_like(streams) | {"count": projection.rows, "rounds": mixing.rounds}


def _streams(device: Device, streams: Sequence[int]) -> tuple[Tensor, Tensor]:
    weights = noise(device, _TOKENS, streams[0] * (2 + streams[0])).float()
    return noise(device, _TOKENS, *streams), weights


def _streams_like(streams: Tensor, *_: object) -> dict[str, Any]:
    return {"streams": tuple(streams.shape[1:])}


def _read(device: Device, streams: Sequence[int] = _ODD) -> Run:
    return partial(ops.read_streams, *_streams(device, streams))


def _enter(device: Device, streams: Sequence[int] = _STREAMS, biased: bool = False) -> Run:
    return partial(ops.enter_streams, *_streams(device, streams), _norm(device, streams[1], biased))


def _enter_like(streams: Tensor, _: Tensor, norm: ops.Norm) -> dict[str, Any]:
    return _streams_like(streams) | {"biased": norm.bias is not None}


def _write(device: Device, streams: Sequence[int] = _STREAMS) -> Run:
    old, weights = _streams(device, streams)
    return partial(ops.write_streams, old, noise(device, _TOKENS, streams[1]), weights)


def _gate(device: Device) -> Run:
    return partial(ops.limited_gate, 2 * noise(device, _TOKENS, 2 * _ODD[1]), 1.5)


def _gate_of_experts(device: Device, width: int = 4096, limit: float = 10.0) -> Run:
    x, counts = min(limit, 10) * noise(device, _TOKENS, width), device.upload(np.array([4, 0, 7]))
    return lambda: ops.limited_gate_of_experts(x, limit, counts)[:11]


def _gate_like(x: Tensor, limit: float, _: Tensor) -> dict[str, Any]:
    return {"width": x.shape[1], "limit": limit}


def _turn(
    device: Device,
    heads: Sequence[int] = (6, 128),
    span: int = _SPAN,
    earlier: int = 0,
    undo: bool = False,
) -> Run:
    x, finish = noise(device, _TOKENS, *heads), _finish(device, _TOKENS, heads[1], span, False)

    def run() -> Tensor:
        ops.turn_ends(turned := x.clone(), finish.positions, finish.angles, earlier, undo)
        return turned

    return run


def _turn_like(x: Tensor, _: Tensor, angles: Tensor, earlier: int, undo: bool) -> dict[str, Any]:
    return {"heads": tuple(x.shape[1:]), "span": angles.shape[1], "earlier": earlier, "undo": undo}


def _heads(
    device: Device, heads: Sequence[int] = (8, 512), span: int = _SPAN, biased: bool = False
) -> Run:
    finish = _finish(device, _TOKENS, heads[1], span, biased)
    return partial(ops.finish_heads, 3 * noise(device, _TOKENS, *heads), finish)


def _heads_like(x: Tensor, finish: ops.Finish) -> dict[str, Any]:
    return {"heads": tuple(x.shape[1:])} | _finish_like(finish)


def _keep(
    device: Device, width: int = 512, rate: int = 1, span: int = _SPAN, biased: bool = False
) -> Run:
    cache, tokens = filled_cache(device, MIXED, width, rate=rate)
    x, finish = 3 * noise(device, tokens, 1, width), _finish(device, tokens, width, span, biased)

    def run() -> Tensor:
        ops.keep_entries(x, finish, cache)
        return cache.keys[1:].clone()

    return run


def _keep_like(x: Tensor, finish: ops.Finish, cache: PagedCache) -> dict[str, Any]:
    return {"width": x.shape[2], "rate": compress_ratio_of(cache)} | _finish_like(finish)


def _attend(
    device: Device,
    step: str,
    sources: Sequence[tuple[int, int, int | None]],
    heads: Sequence[int] = (8, 512),
    span: int = _SPAN,
) -> Run:
    """Each of the `sources` is a rate, the number of entries chosen, and a window."""
    made = [filled_source(device, _STEPS[step], (heads[1], 0), *each) for each in sources]
    tokens = made[0].cache.index.host_query_starts[-1]
    query, sinks = noise(device, tokens, *heads), 3 * noise(device, heads[0]).float()
    finish = _finish(device, tokens, heads[1], span, False)

    def run() -> Tensor:
        out = torch.empty_like(query)
        ops.attend_entries(made, 0.08, sinks, query, finish.positions, finish.angles, out)
        return out[:-1]

    return run


def _attend_like(
    sources: Sequence[Source], _: float, __: Tensor, query: Tensor, *others: Tensor
) -> list[Example]:
    own = [
        (compress_ratio_of(each.cache), 0 if each.chosen is None else _CHOSEN, each.window)
        for each in sources
    ]
    sizes = {"sources": own, "heads": tuple(query.shape[1:]), "span": others[1].shape[1]}
    return [sized("attend_entries", _attend, query.dtype, step=step, **sizes) for step in _STEPS]


def _pool(device: Device, rate: int, overlaps: bool, width: int = 100) -> Run:
    wide = width * (1 + overlaps)
    states, tokens = filled_cache(device, MIXED, 2 * wide)
    biases, out = noise(device, rate, wide).float(), noise(device, tokens, 1, width)

    def run() -> Tensor:
        ops.pool_states(states, biases, overlaps, out)
        return out

    return run


def _pool_like(_: PagedCache, biases: Tensor, overlaps: bool, *__: object) -> dict[str, Any]:
    return {"rate": len(biases), "overlaps": overlaps, "width": biases.shape[1] // (1 + overlaps)}


def _compress(
    device: Device,
    rate: int,
    overlaps: bool,
    width: int = 512,
    span: int = _SPAN,
    biased: bool = False,
) -> Run:
    wide = width * (1 + overlaps)
    states, tokens = filled_cache(device, MIXED, 2 * wide)
    cache, biases = filled_cache(device, MIXED, width, rate=rate)[0], noise(device, rate, wide)
    finish = _finish(device, tokens, width, span, biased)

    def run() -> Tensor:
        ops.compress_entries(states, biases.float(), overlaps, finish, cache)
        return cache.keys[1:].clone()

    return run


def _compress_like(
    states: PagedCache, biases: Tensor, overlaps: bool, finish: ops.Finish, _: PagedCache
) -> dict[str, Any]:
    return _pool_like(states, biases, overlaps) | _finish_like(finish)


def _trial(
    operation: Operation[..., Any], prepare: Callable[..., Run], sizes: Callable[..., Any]
) -> Trial:
    def examples(first: Any, *others: Any) -> list[Example]:
        dtype: torch.dtype = (first.keys if isinstance(first, PagedCache) else first).dtype
        return [sized(operation.name, prepare, dtype, **sizes(first, *others))]

    return Trial(operation, examples)


_RUNS = {"overlapping runs of 4": (4, True), "runs of 128": (128, False)}

EXAMPLES = [
    Example("stream_weights", "of a sublayer", partial(_weights, count=_WEIGHTS)),
    Example("stream_weights", "before the head", partial(_weights, count=_ODD[0])),
    Example("weigh_streams", "of a sublayer", _weigh),
    Example("weigh_streams", "before the head", partial(_weigh, count=_STREAMS[0])),
    Example("read_streams", f"width {_ODD[1]}", _read),
    Example("enter_streams", f"width {_STREAMS[1]}", _enter),
    Example("write_streams", f"width {_STREAMS[1]}", _write),
    Example("write_streams", f"width {_ODD[1]}", partial(_write, streams=_ODD)),
    Example("limited_gate", f"width {_ODD[1]}", _gate),
    Example("limited_gate_of_experts", "with rows to spare", _gate_of_experts),
    Example("turn_ends", "at a run's start", partial(_turn, earlier=3)),
    Example("turn_ends", "undone", partial(_turn, undo=True)),
    Example("finish_heads", "queries", _heads),
    Example("keep_entries", "of the window", _keep),
    *(
        Example("attend_entries", step, partial(_attend, step=step, sources=((1, 0, _WINDOW), far)))
        for step, far in (("decode", (4, _CHOSEN, None)), ("mixed", (128, 0, None)))
    ),
    *(
        Example(name, case, partial(prepare, rate=rate, overlaps=overlaps))
        for name, prepare in (("pool_states", _pool), ("compress_entries", _compress))
        for case, (rate, overlaps) in _RUNS.items()
    ),
]

TRIALS = [
    _trial(ops.weigh_streams, _weigh, _weigh_like),
    _trial(ops.read_streams, _read, _streams_like),
    _trial(ops.enter_streams, _enter, _enter_like),
    _trial(ops.write_streams, _write, _streams_like),
    _trial(ops.limited_gate_of_experts, _gate_of_experts, _gate_like),
    _trial(ops.turn_ends, _turn, _turn_like),
    _trial(ops.finish_heads, _heads, _heads_like),
    _trial(ops.keep_entries, _keep, _keep_like),
    Trial(ops.attend_entries, _attend_like),
    _trial(ops.pool_states, _pool, _pool_like),
    _trial(ops.compress_entries, _compress, _compress_like),
]
