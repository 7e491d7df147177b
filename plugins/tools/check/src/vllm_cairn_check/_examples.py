"""What `cairn check` and a start-up trial run of core's operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from vllm_cairn import ops
from vllm_cairn.checks import Example, Trial, cut_down, noise, sized
from vllm_cairn.device import Device
from vllm_cairn.generation import apply_grammars

Run = Callable[[], Tensor]

_TOKENS = 33
_WIDTH = 1024
_VOCABULARY = 32000


def _linear(rows: int, device: Device) -> Run:
    x, bias = noise(device, rows, _WIDTH), noise(device, 2 * _WIDTH)
    weight = ops.pack_weight(noise(device, 2 * _WIDTH, _WIDTH) / 32, False)
    return lambda: ops.linear(x, weight, bias, x.dtype)


def _embed(device: Device) -> Run:
    weight = ops.pack_weight(noise(device, 500, _WIDTH), True)
    return partial(ops.embed, device.upload(np.arange(0, 500, 7)), weight)


def _packed(device: Device, rows: int, columns: int, embeds: bool) -> Run:
    weight = ops.pack_weight(noise(device, rows, columns), embeds)
    x, bias = noise(device, 9, columns) / columns**0.5, noise(device, rows)
    tokens = device.upload(np.array([rows - 1, 0, rows // 2]))

    def run() -> Tensor:
        parts = [ops.linear(x[:1], weight, None, x.dtype), ops.linear(x, weight, bias, x.dtype)]
        parts += [ops.embed(tokens, weight)] if embeds else []
        return torch.cat([part.flatten() for part in parts])

    return run


def _norm(
    device: Device, shape: Sequence[int], scale: torch.dtype | None, added: bool = False
) -> Run:
    x, residual = noise(device, 2, _TOKENS, 12, *shape)[:, :, 2:10]
    scales = noise(device, *shape).to(scale) if scale else None
    if added:
        terms = x[:, 0], residual[:, 0].contiguous()
        return lambda: torch.stack(ops.add_rms_norm(*terms, scales, 1e-6))
    return partial(ops.rms_norm, x, scales, 1e-6)


def _scaled_norm(width: int, added: bool, device: Device) -> Run:
    return _norm(device, [width], device.settings.dtype, added)


def _norm_like(operation: str, x: Tensor, *others: Tensor | None) -> list[Example]:
    scale, added = others[-2], operation == "add_rms_norm"
    shape, dtype = (x.shape[-1:], None) if scale is None else (scale.shape, scale.dtype)
    return [sized(operation, partial(_norm, added=added), x.dtype, shape=[*shape], scale=dtype)]


def _rotate(
    device: Device,
    span: int,
    adjacent: bool,
    heads: int = 8,
    width: int = 128,
    table: torch.dtype | None = None,
) -> Run:
    x = noise(device, _TOKENS, heads + 4, width)[:, 2:-2]
    angles = noise(device, 200, span).clamp(-1, 1).to(table or x.dtype)
    return partial(ops.rope, x, device.upload(np.arange(_TOKENS) * 5), angles, adjacent)


def _rotate_like(x: Tensor, positions: Tensor, angles: Tensor, adjacent: bool) -> list[Example]:
    sizes = {"heads": x.shape[1], "width": x.shape[2], "span": angles.shape[1]}
    return [sized("rope", _rotate, x.dtype, **sizes, adjacent=adjacent, table=angles.dtype)]


def _pair(
    device: Device,
    heads: Sequence[int] = (32, 4),
    width: int = 128,
    span: int = 128,
    adjacent: bool = False,
    table: torch.dtype | None = None,
    scales: Sequence[torch.dtype | None] = (None, None),
    by_axes: bool = False,
) -> Run:
    query, key, _ = noise(device, _TOKENS, sum(heads) + 2, width).split([*heads, 2], dim=1)
    angles = noise(device, 200, span).clamp(-1, 1).to(table or query.dtype)
    axes = device.upload(np.arange(span) % (span // 2) % 3) if by_axes else None
    positions = device.upload(torch.randint(200, (3, _TOKENS) if by_axes else (_TOKENS,)).numpy())
    norms = [(noise(device, width).to(each), 1e-6) if each else None for each in scales]
    rotary = ops.Rotary(angles, adjacent, axes)
    given: Any = query, key if heads[1] else None, positions, rotary, *norms
    return lambda: torch.cat([x for x in ops.rope_pair(*given) if x is not None], dim=1)


def _pair_like(
    query: Tensor, key: Tensor | None, _: Tensor, rotary: ops.Rotary, *norms: ops.HeadNorm | None
) -> list[Example]:
    sizes = {
        "heads": (query.shape[1], 0 if key is None else key.shape[1]),
        **{"width": query.shape[2], "span": rotary.angles.shape[1], "adjacent": rotary.adjacent},
        **{"table": rotary.angles.dtype, "by_axes": rotary.axes is not None},
        "scales": [each[0].dtype if each else None for each in norms],
    }
    return [sized("rope_pair", _pair, query.dtype, **sizes)]


def _gate(device: Device, width: int = 2 * _WIDTH, activation: ops.Activation = "silu") -> Run:
    return partial(ops.act_and_mul, noise(device, _TOKENS, width), activation)


def _gate_like(x: Tensor, activation: ops.Activation) -> list[Example]:
    return [sized("act_and_mul", _gate, x.dtype, width=x.shape[-1], activation=activation)]


def _logits(device: Device, vocabulary: int = _VOCABULARY) -> Tensor:
    return 3 * noise(device, 4, vocabulary).float()


_CUTOFFS = {
    "top-k and top-p": ([1, 50, 1024, 7], [1, 0.9, 0.5, 1]),
    "top-k on some rows": ([0, 5, 0, 0], [0.3, 1, 0.8, 1]),
}


def _truncate(device: Device, by: str, vocabulary: int = _VOCABULARY) -> Run:
    logits, (top_k, top_p) = _logits(device, vocabulary), _CUTOFFS[by]
    cutoffs = ops.Cutoffs(
        temperature=np.array([1, 0.5, 2, 1], np.float32),
        min_p=np.array([0, 0, 0.01, 0], np.float32),
        top_k=np.array(top_k, np.int64).clip(max=vocabulary),
        top_p=np.array(top_p, np.float32),
        upload=device.upload,
    )

    def run() -> Tensor:
        kept = logits.clone()
        ops.top_k_top_p(kept, cutoffs)
        return torch.cat([kept.isfinite().float().sum(dim=-1).log(), kept.amax(dim=-1) / 4])

    return run


def _truncate_like(logits: Tensor, _: ops.Cutoffs) -> list[Example]:
    like = partial(sized, "top_k_top_p", _truncate, logits.dtype, vocabulary=logits.shape[1])
    # Rounding may move the edge of a wide nucleus by a token.
    return [attrs.evolve(like(by=by), tolerance=3e-3) for by in _CUTOFFS]


def _draw(device: Device, vocabulary: int = _VOCABULARY) -> Run:
    keys = np.array([(-1, -1), (1, 2), (2**32 - 1, 2**31), (12345, 0)], np.int64)
    return partial(ops.gumbel_sample, _logits(device, vocabulary), device.upload(keys))


def _grammar(device: Device, vocabulary: int = _VOCABULARY) -> Run:
    logits = _logits(device, vocabulary)
    words = torch.randint(
        -(2**31), 2**31, (2, max(1, vocabulary // 32 - 1)), dtype=torch.int32
    ).numpy()

    def run() -> Tensor:
        masked = logits.clone()
        apply_grammars(masked, [3, 1], words, device)
        return masked == -torch.inf

    return run


def _penalize(device: Device, vocabulary: int = _VOCABULARY) -> Run:
    logits = _logits(device, vocabulary)
    tokens = device.upload(torch.randint(vocabulary, (3, 50)).repeat(1, 3).int().numpy())
    places = np.array([(3, 0, 40, 150), (0, 2, 70, 70), (1, 1, 1, 66)])
    factors = np.array([(1.5, 0.5, -1), (2, 1, 1), (1, 0, 2)], np.float32)

    def run() -> Tensor:
        lowered = logits.clone()
        ops.penalize(lowered, tokens, ops.Penalties(places, factors, device.upload))
        return lowered

    return run


def _by_vocabulary(
    name: str, prepare: Callable[..., Run], logits: Tensor, *_: object
) -> list[Example]:
    return [sized(name, prepare, logits.dtype, vocabulary=logits.shape[1])]


def _packed_like(matrix: Tensor, embeds: bool) -> list[Example]:
    return [sized("pack_weight", _packed, matrix.dtype, **cut_down(*matrix.shape), embeds=embeds)]


EXAMPLES = [
    Example("linear", "1 row", partial(_linear, 1)),
    Example("linear", f"{_TOKENS} rows", partial(_linear, _TOKENS)),
    Example("embed", "72 tokens", _embed),
    Example("rms_norm", "strided heads", partial(_scaled_norm, 128, False)),
    Example("add_rms_norm", f"width {_WIDTH}", partial(_scaled_norm, _WIDTH, True)),
    Example("rope", "halves", partial(_rotate, span=128, adjacent=False)),
    Example("rope", "neighbours, partial", partial(_rotate, span=64, adjacent=True)),
    Example("rope_pair", "32 and 4 heads", _pair),
    Example("rope_pair", "after norms", lambda on: _pair(on, scales=[on.settings.dtype] * 2)),
    Example("act_and_mul", "silu", _gate),
    *(Example("top_k_top_p", by, partial(_truncate, by=by)) for by in _CUTOFFS),
    Example("gumbel_sample", "greedy and keyed", _draw),
    Example("mask_tokens", "two rows of four", _grammar),
    Example("penalize", "three rows of four", _penalize),
]

TRIALS = [
    Trial(ops.pack_weight, _packed_like, readers=(ops.linear, ops.embed)),
    *(Trial(each, partial(_norm_like, each.name)) for each in (ops.rms_norm, ops.add_rms_norm)),
    Trial(ops.rope, _rotate_like),
    Trial(ops.rope_pair, _pair_like),
    Trial(ops.act_and_mul, _gate_like),
    Trial(ops.top_k_top_p, _truncate_like),
    Trial(ops.gumbel_sample, partial(_by_vocabulary, "gumbel_sample", _draw)),
    Trial(ops.mask_tokens, partial(_by_vocabulary, "mask_tokens", _grammar)),
    Trial(ops.penalize, partial(_by_vocabulary, "penalize", _penalize)),
]
