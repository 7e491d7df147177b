"""What `cairn check` runs."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from vllm_cairn.checks import Example, noise, row_over
from vllm_cairn.device import Device
from vllm_cairn.states import StateIndex
from vllm_cairn.step import Batch
from vllm_cairn_mamba import ops

_HEADS, _WIDTH = 4, 128
_STEPS = {"decode": (1, 1, 1), "mixed": (1, 2, 100)}


def _index(device: Device, counts: Sequence[int]) -> StateIndex:
    """Rows that go on from the states in their blocks, and then one of padding."""
    rows = (row_over([block], 5, count) for block, count in zip((3, 1, 4), counts, strict=True))
    index = StateIndex(device, 0, 512, [])
    index.update(Batch(tuple(rows)).padded([1]))
    return index


def _with_states(
    step: Callable[[torch.Tensor], torch.Tensor], before: torch.Tensor
) -> torch.Tensor:
    """The real rows' results, and all the states after the step."""
    states = before.clone()
    return torch.cat([step(states)[:-1].flatten(), states.flatten()])


def _convolve(counts: Sequence[int], device: Device) -> Callable[[], torch.Tensor]:
    x, windows = noise(device, sum(counts) + 1, 640), noise(device, 5, 3, 576)
    taps, bias = noise(device, 4, 576).float(), noise(device, 576).float()
    index = _index(device, counts)
    return partial(_with_states, lambda w: ops.convolve(x[:, :576], taps, bias, w, index), windows)


def _recur(
    counts: Sequence[int], decays: int, corrects: bool, device: Device
) -> Callable[[], torch.Tensor]:
    tokens, dtype = sum(counts) + 1, device.settings.dtype
    units = functional.normalize(torch.randn(2, tokens, _HEADS // 2, _WIDTH), dim=-1)
    query, key = units.to(dtype).to(device.torch_device)
    value, before = noise(device, tokens, _HEADS, _WIDTH), noise(device, 5, _HEADS, _WIDTH, _WIDTH)
    log_decay = -0.1 * noise(device, tokens, _HEADS, decays).float().abs()
    strength = noise(device, tokens, _HEADS).float().sigmoid()
    skip = None if corrects else noise(device, _HEADS).float()
    inputs, index = (query, key, value, log_decay, strength), _index(device, counts)
    return partial(_with_states, lambda s: ops.recur(*inputs, corrects, skip, s, index), before)


def _gates(floor: float | None, device: Device) -> Callable[[], torch.Tensor]:
    rate, bias = noise(device, 2, _HEADS * _WIDTH).float()
    forget, write = 4 * noise(device, 9, _HEADS * _WIDTH), noise(device, 9, _HEADS)
    forgetting = ops.Forgetting(rate.exp(), bias, floor)
    return lambda: torch.cat(ops.gates(forget, forgetting, write, 1.0), dim=1)


def _norm(gating: ops.Gating, device: Device) -> Callable[[], torch.Tensor]:
    x, gate = noise(device, 2, 9, _HEADS, _WIDTH)
    return partial(ops.gated_norm, x, gate, noise(device, 1, _WIDTH).float(), 1e-6, gating)


_RULES = {"Gated DeltaNet": (1, True), "KDA": (_WIDTH, True), "Mamba2": (1, False)}

EXAMPLES = [
    *(Example("convolve", step, partial(_convolve, counts)) for step, counts in _STEPS.items()),
    Example("gates", "by softplus", partial(_gates, None)),
    Example("gates", "with a floor", partial(_gates, -5.0)),
    *(
        Example("recur", f"{step}, {name}", partial(_recur, counts, *rule))
        for step, counts in _STEPS.items()
        for name, rule in _RULES.items()
    ),
    Example("gated_norm", "gate last", partial(_norm, "silu")),
    Example("gated_norm", "gate first", partial(_norm, "silu_first")),
]
