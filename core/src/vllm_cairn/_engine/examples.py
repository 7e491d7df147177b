"""What `cairn check` runs of core's operations."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from vllm_cairn import ops
from vllm_cairn._engine.filters import apply_grammars
from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device

Run = Callable[[], torch.Tensor]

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


def _rms_norm(device: Device) -> Run:
    heads = noise(device, _TOKENS, 12, 128)[:, 2:10]
    return partial(ops.rms_norm, heads, noise(device, 128), 1e-6)


def _add_rms_norm(device: Device) -> Run:
    x, residual = noise(device, 2, _TOKENS, _WIDTH)
    scale = noise(device, _WIDTH)
    return lambda: torch.stack(ops.add_rms_norm(x, residual, scale, 1e-6))


def _rotate(span: int, adjacent: bool, device: Device) -> Run:
    x, angles = noise(device, _TOKENS, 12, 128)[:, 2:10], noise(device, 200, span).clamp(-1, 1)
    return partial(ops.rotate, x, device.upload(np.arange(_TOKENS) * 5), angles, adjacent)


def _gate(device: Device) -> Run:
    return partial(ops.gate, noise(device, _TOKENS, 2 * _WIDTH), "silu")


def _logits(device: Device) -> torch.Tensor:
    return 3 * noise(device, 4, _VOCABULARY).float()


def _truncate(top_k: list[int], top_p: list[float], device: Device) -> Run:
    logits = _logits(device)
    cutoffs = ops.Cutoffs(
        temperature=np.array([1, 0.5, 2, 1], np.float32),
        min_p=np.array([0, 0, 0.01, 0], np.float32),
        top_k=np.array(top_k, np.int64),
        top_p=np.array(top_p, np.float32),
        upload=device.upload,
    )

    def run() -> torch.Tensor:
        kept = logits.clone()
        ops.truncate(kept, cutoffs)
        return kept.isfinite().sum(dim=-1).float().log()

    return run


def _draw(device: Device) -> Run:
    keys = np.array([(-1, -1), (1, 2), (2**32 - 1, 2**31), (12345, 0)], np.int64)
    return partial(ops.draw, _logits(device), device.upload(keys))


def _grammar(device: Device) -> Run:
    logits = _logits(device)
    words = torch.randint(-(2**31), 2**31, (2, _VOCABULARY // 32 - 1), dtype=torch.int32).numpy()

    def run() -> torch.Tensor:
        masked = logits.clone()
        apply_grammars(masked, [3, 1], words, device)
        return masked == -torch.inf

    return run


EXAMPLES = [
    Example("linear", "1 row", partial(_linear, 1)),
    Example("linear", f"{_TOKENS} rows", partial(_linear, _TOKENS)),
    Example("embed", "72 tokens", _embed),
    Example("rms_norm", "strided heads", _rms_norm),
    Example("add_rms_norm", f"width {_WIDTH}", _add_rms_norm),
    Example("rotate", "halves", partial(_rotate, 128, False)),
    Example("rotate", "neighbours, partial", partial(_rotate, 64, True)),
    Example("gate", "silu", _gate),
    Example("truncate", "top-k and top-p", partial(_truncate, [1, 50, 1024, 7], [1, 0.9, 0.5, 1])),
    Example("truncate", "top-k on some rows", partial(_truncate, [0, 5, 0, 0], [0.3, 1, 0.8, 1])),
    Example("draw", "greedy and keyed", _draw),
    Example("grammar", "two rows of four", _grammar),
]
