"""DeepSeek V4's residual streams, activation, rotation and compression."""

from typing import Any

import torch
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels.sparse import GATHERED, covers, entries, gathered
from vllm_cairn_cpu._native import DTYPES, Field, Library, heads
from vllm_cairn_cpu._signature import Signature

_STREAMS = "T[tokens* streams width]/"
_WEIGH = Signature(
    streams=_STREAMS,
    projected="any[tokens* weights]/",
    scales="f32[weights]",
    biases="f32[weights]",
    where=lambda n: n.weights in (n.streams, n.streams * (2 + n.streams)),
)
_READ = Signature(
    streams=_STREAMS, weights="f32[tokens* weights]/weights", where=lambda n: n.weights >= n.streams
)
_WRITE = Signature(
    streams=_STREAMS,
    update="any[tokens* width]/",
    weights="f32[tokens* weights]/weights",
    where=lambda n: n.weights == n.streams * (2 + n.streams),
)
_GATE = Signature(x="T[tokens* width]/", where=lambda n: n.width % 2 == 0)
_TURN = Signature(
    x="T[tokens* heads width]/width",
    positions="any[tokens*]/",
    angles="f32[places span]",
    earlier="earlier*",
    where=lambda n: n.span <= n.width and n.span % 2 == 0,
)
_POOL = Signature(
    lambda n: (
        covers(n) and n.each == n.block and n.width == 2 * n.wide == 2 * n.pooled * (1 + n.overlaps)
    ),
    **GATHERED,
    biases="f32[rate wide]",
    overlaps="overlaps*",
    out="T[tokens* one pooled]",
)


def kernels(library: Library) -> list[Kernel]:
    def stream_weights(streams: Tensor, projected: Tensor, mixing: Any) -> Tensor:
        out = torch.empty(projected.shape, dtype=torch.float32)
        library.launch(
            "stream_weights",
            *(*_streams(streams), projected.float().contiguous(), mixing.scales, mixing.biases),
            *(out, out.shape[1], mixing.rounds, float(mixing.norm_epsilon), float(mixing.epsilon)),
        )
        return out

    def read_streams(streams: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty(len(streams), streams.shape[2], dtype=streams.dtype)
        library.launch("mix_streams", *_streams(streams), None, weights, weights.stride(0), out)
        return out

    def write_streams(streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty(streams.shape, dtype=streams.dtype)
        given = update.to(streams.dtype).contiguous(), weights, weights.stride(0)
        library.launch("mix_streams", *_streams(streams), *given, out)
        return out

    def limited_gate(x: Tensor, limit: float) -> Tensor:
        out = torch.empty(len(x), x.shape[1] // 2, dtype=x.dtype)
        sizes = DTYPES[x.dtype], *out.shape, float(limit)
        library.launch("limited_gate", x.contiguous(), out, *sizes)
        return out

    def turn_ends(x: Tensor, positions: Tensor, angles: Tensor, earlier: int, undo: bool) -> None:
        library.launch(
            "turn_ends",
            *(*heads(x[..., -angles.shape[1] :]), positions.long().contiguous(), angles),
            *(DTYPES[x.dtype], *x.shape[:2], *angles.shape, earlier, undo),
        )

    def pool_states(states: PagedCache, biases: Tensor, overlaps: bool, out: Tensor) -> None:
        library.launch(
            "pool_states",
            *(*entries(states.keys, states.index), biases, out, DTYPES[out.dtype]),
            *(len(out), out.shape[2], len(biases), overlaps),
        )

    return [
        Kernel("vllm_cairn_deepseek_v4.ops:stream_weights", "cpu", stream_weights, _takes_weights),
        Kernel("vllm_cairn_deepseek_v4.ops:read_streams", "cpu", read_streams, _READ.fits),
        Kernel("vllm_cairn_deepseek_v4.ops:write_streams", "cpu", write_streams, _WRITE.fits),
        Kernel(
            "vllm_cairn_deepseek_v4.ops:limited_gate",
            "cpu",
            limited_gate,
            lambda x, _: _GATE.fits(x),
        ),
        Kernel(
            "vllm_cairn_deepseek_v4.ops:turn_ends",
            "cpu",
            turn_ends,
            lambda *given: _TURN.fits(*given[:4]),
        ),
        Kernel(
            "vllm_cairn_deepseek_v4.ops:pool_states",
            "cpu",
            pool_states,
            lambda c, *rest: _POOL.fits(*gathered(c), *rest),
        ),
    ]


def _streams(streams: Tensor) -> tuple[Field, ...]:
    return streams.contiguous(), DTYPES[streams.dtype], *streams.shape


def _takes_weights(streams: Tensor, projected: Tensor, mixing: Any) -> bool:
    return _WEIGH.fits(streams, projected, mixing.scales, mixing.biases)
