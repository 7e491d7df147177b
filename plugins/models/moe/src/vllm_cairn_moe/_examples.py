"""What `cairn check` runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_cairn.checks import Example, noise
from vllm_cairn.device import Device
from vllm_cairn_moe import ops

_TOKENS, _EXPERTS, _TOP_K, _WIDTH = 37, 64, 4, 256


def _route(device: Device, biased: bool = False, **routing: Any) -> Callable[[], torch.Tensor]:
    logits = torch.randn(_TOKENS, _EXPERTS).to(device.torch_device)
    bias = (0.1 * torch.randn(_EXPERTS)).to(device.torch_device) if biased else None
    rule = ops.Routing(_TOP_K, bias=bias, **routing)

    def run() -> torch.Tensor:
        weights, chosen = ops.route(logits, rule)
        return torch.zeros_like(logits).scatter(1, chosen.long(), weights)

    return run


def _dispatched(device: Device) -> Callable[[], tuple[torch.Tensor, ...]]:
    # The last experts get no token.
    chosen = torch.rand(_TOKENS, _EXPERTS - 9).topk(_TOP_K).indices.int().to(device.torch_device)
    return partial(ops.dispatch, noise(device, _TOKENS, _WIDTH), chosen, _EXPERTS)


def _dispatch(device: Device) -> Callable[[], torch.Tensor]:
    run = _dispatched(device)
    return lambda: torch.cat([part.float().flatten() for part in run()]).sin()


def _multiply(device: Device) -> Callable[[], torch.Tensor]:
    rows, _, counts = _dispatched(device)()
    weight = ops.pack_experts(noise(device, _EXPERTS, 96, _WIDTH))
    return partial(ops.grouped_linear, rows, weight, counts)


def _combine(device: Device) -> Callable[[], torch.Tensor]:
    rows, places, _ = _dispatched(device)()
    weights = torch.rand(_TOKENS, _TOP_K).to(device.torch_device)
    return partial(ops.combine, rows, places, weights, noise(device, _TOKENS, _WIDTH))


_ROUTINGS: dict[str, dict[str, Any]] = {
    "softmax, renormalized": {"scoring": "softmax", "renormalize": True},
    "softmax, in groups": {
        "scoring": "softmax",
        "renormalize": False,
        "groups": 8,
        "top_groups": 2,
    },
    "sigmoid, biased, in groups": {
        **{"scoring": "sigmoid", "renormalize": True, "biased": True, "scale": 2.5},
        **{"groups": 8, "top_groups": 3},
    },
    "sigmoid, as it is": {"scoring": "sigmoid", "renormalize": False, "scale": 2.0},
    "root of softplus": {"scoring": "sqrtsoftplus", "renormalize": True, "biased": True},
}

EXAMPLES = [
    *(Example("route", case, partial(_route, **routing)) for case, routing in _ROUTINGS.items()),
    Example("dispatch", "with idle experts", _dispatch),
    Example("grouped_linear", "with idle experts", _multiply),
    Example("combine", "with a shared expert", _combine),
]
