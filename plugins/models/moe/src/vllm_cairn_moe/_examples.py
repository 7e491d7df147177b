"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.checks import Example, Trial, cut_down, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_moe import ops

Run = Callable[[], Tensor]

_TOKENS, _EXPERTS, _TOP_K, _WIDTH = 37, 64, 4, 256


def _route(
    device: Device,
    experts: int = _EXPERTS,
    top_k: int = _TOP_K,
    biased: bool = False,
    is_given: bool = False,
    **rule: Any,
) -> Run:
    logits = torch.randn(_TOKENS, experts).to(device.torch_device)
    bias = (0.1 * torch.randn(experts)).to(device.torch_device) if biased else None
    given = torch.rand(_TOKENS, experts).topk(top_k).indices.int().to(device.torch_device)
    routing = ops.Routing(top_k, bias=bias, given=given if is_given else None, **rule)

    def run() -> Tensor:
        weights, chosen = ops.route(logits, routing)
        return torch.zeros_like(logits).scatter(1, chosen.long(), weights)

    return run


def _route_like(logits: Tensor, routing: ops.Routing) -> list[Example]:
    rule = attrs.asdict(routing, recurse=False, filter=attrs.filters.exclude("bias", "given"))
    rule |= {"experts": logits.shape[1], "biased": routing.bias is not None}
    rule |= {"is_given": True} if routing.given is not None else {}
    # In fp32, whatever the model's: in 16 bits logits tie, and either expert would be right.
    return [attrs.evolve(sized("route", _route, torch.float32, **rule), tolerance=1e-3)]


def _dispatched(
    device: Device, experts: int = _EXPERTS, top_k: int = _TOP_K, width: int = _WIDTH
) -> Callable[[], tuple[Tensor, ...]]:
    # The last experts get no token. One that stands for other ranks' is chosen repeatedly.
    chosen = torch.randint(experts - experts // 4, (_TOKENS, top_k), dtype=torch.int32)
    x = noise(device, _TOKENS, width)
    return partial(ops.dispatch, x, chosen.to(device.torch_device), experts)


def _dispatch(device: Device, **sizes: int) -> Run:
    run = _dispatched(device, **sizes)
    return lambda: torch.cat([part.float().flatten() for part in run()]).sin()


def _dispatch_like(x: Tensor, chosen: Tensor, experts: int) -> list[Example]:
    sizes = {"experts": experts, "top_k": chosen.shape[1], "width": x.shape[1]}
    return [sized("dispatch", _dispatch, x.dtype, **sizes)]


def _multiply(
    device: Device, experts: int = _EXPERTS, rows: int = 96, columns: int = _WIDTH
) -> Run:
    x, _, counts = _dispatched(device, experts, width=columns)()
    weight = ops.pack_experts(noise(device, experts, rows, columns))
    return partial(ops.grouped_linear, x, weight, counts)


def _experts_like(stack: Tensor) -> list[Example]:
    """A few of their size, and then as many that are small."""
    like = partial(sized, "pack_experts", _multiply, stack.dtype)
    few = like(experts=min(len(stack), 4), **cut_down(*stack.shape[1:]))
    return [few, like(experts=len(stack), rows=96, columns=_WIDTH)]


def _combine(device: Device, top_k: int = _TOP_K, width: int = _WIDTH) -> Run:
    rows, places, _ = _dispatched(device, top_k=top_k, width=width)()
    weights = torch.rand(_TOKENS, top_k).to(device.torch_device)
    return partial(ops.combine, rows, places, weights, noise(device, _TOKENS, width))


def _combine_like(rows: Tensor, places: Tensor, weights: Tensor, _: object) -> list[Example]:
    return [sized("combine", _combine, rows.dtype, top_k=weights.shape[1], width=rows.shape[1])]


def _held(device: Device, experts: int = _EXPERTS, top_k: int = _TOP_K, width: int = _WIDTH) -> Run:
    """A rank holds a quarter of the experts. Each answers with its rows, plus their count."""
    chosen = torch.rand(_TOKENS, experts + 1).topk(top_k).indices.int()
    weights, x = torch.rand(_TOKENS, top_k), noise(device, _TOKENS, width)
    choices = x, weights.to(device.torch_device), chosen.to(device.torch_device)
    held = range(experts // 4, max(1, experts // 2))

    def run(rows: Tensor, counts: Tensor) -> Tensor:
        biases = counts.float()[:, None].expand(-1, width).to(rows.dtype)
        return ops.add_by_expert.portable(rows, biases, counts)

    return partial(ops.answer_held, choices, run, held, experts, x.sin)


def _held_like(choices: Any, _: object, held: range, experts: int, __: object) -> list[Example]:
    x, _, chosen = choices
    sizes = {"experts": experts, "top_k": chosen.shape[1], "width": x.shape[1]}
    return [sized("answer_held", _held, x.dtype, **sizes)]


def _add(device: Device, experts: int = _EXPERTS, width: int = _WIDTH) -> Run:
    x, _, counts = _dispatched(device, experts, width=width)()
    return partial(ops.add_by_expert, x, noise(device, experts, width), counts)


def _add_like(x: Tensor, biases: Tensor, counts: Tensor) -> list[Example]:
    return [sized("add_by_expert", _add, x.dtype, experts=len(biases), width=x.shape[1])]


def _clip(device: Device, width: int = _WIDTH, alpha: float = 1.702, beta: float = 1.0) -> Run:
    return partial(ops.clipped_gate, noise(device, _TOKENS, width), 0.7, alpha, beta)


def _clip_like(x: Tensor, limit: float, alpha: float, beta: float) -> list[Example]:
    return [sized("clipped_gate", _clip, x.dtype, width=x.shape[-1], alpha=alpha, beta=beta)]


def _share(device: Device) -> Run:
    x = noise(device, _TOKENS, _WIDTH)
    return lambda: ops.start_shared(x.sin)() + x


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
    Example("add_by_expert", "with idle experts", _add),
    Example("clipped_gate", "with values beyond the limit", _clip),
    Example("combine", "with a shared expert", _combine),
    Example("answer_held", "a quarter of 256 experts", partial(_held, experts=256, width=4096)),
]

TRIALS = [
    Trial(ops.route, _route_like),
    Trial(ops.dispatch, _dispatch_like),
    Trial(ops.pack_experts, _experts_like, readers=(ops.grouped_linear,)),
    Trial(ops.combine, _combine_like),
    Trial(ops.answer_held, _held_like),
    Trial(ops.add_by_expert, _add_like),
    Trial(ops.clipped_gate, _clip_like),
    Trial(ops.start_shared, lambda work: [Example("start_shared", "a sine", _share)]),
]
