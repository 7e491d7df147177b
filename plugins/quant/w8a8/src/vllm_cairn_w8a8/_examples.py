"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch

from vllm_cairn.checks import Example, Trial, cut_down, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_w8a8 import ops

Run = Callable[[], torch.Tensor]

_TOKENS = 37


def _weight(
    device: Device, *stack: int, mixing: int = 1, rows: int = 96, columns: int = 256
) -> ops.Int8Weight:
    matrices = torch.randn(*stack, rows, columns) / columns**0.5
    codes, scales = (each.to(device.torch_device) for each in ops.quantized(matrices, mixing))
    return ops.Int8Weight(codes, scales, rows, columns, device.settings.dtype, mixing)


def _inputs(device: Device, weight: ops.Int8Weight) -> torch.Tensor:
    """Coarse enough to be mixed exactly: a rounding there could move a whole step of int8."""
    return (noise(device, _TOKENS, weight.columns) * 4).round() / 4


def _linear(
    device: Device, static: bool = False, biased: bool = False, embeds: bool = False, **sizes: int
) -> Run:
    weight = _weight(device, **sizes)
    if static:
        offsets = torch.randint(-9999, 9999, (weight.rows,), dtype=torch.int32)
        inputs: Any = {"input_scale": 0.023, "input_offset": -11}
        inputs["offsets"] = offsets.to(device.torch_device)
        weight = attrs.evolve(weight, scales=weight.scales * 0.023, **inputs)
    x, bias = _inputs(device, weight), noise(device, weight.rows) if biased else None
    return partial(ops.int8_linear, x, ops.pack_int8(weight, embeds), bias, x.dtype)


def _grouped(device: Device, experts: int = 4, **sizes: int) -> Run:
    chosen = torch.randint(1, max(2, experts), (_TOKENS,)) % experts  # The first is idle.
    counts = chosen.bincount(minlength=experts).to(device.torch_device)
    weight = _weight(device, len(counts), **sizes)
    x = _inputs(device, weight)
    return partial(ops.int8_grouped_linear, x, ops.pack_int8(weight, False), counts)


def _embed(device: Device, **sizes: int) -> Run:
    weight = _weight(device, **sizes)
    tokens = torch.randint(weight.rows, (_TOKENS,)).to(device.torch_device)
    return partial(ops.int8_embed, tokens, ops.pack_int8(weight, True))


def _like(weight: ops.Int8Weight, embeds: bool) -> list[Example]:
    def use(name: str, prepare: Callable[..., Run], **others: int) -> Example:
        sizes = {"mixing": weight.mixing, **cut_down(weight.rows, weight.columns), **others}
        # An input that lies halfway between two codes may be rounded either way.
        return attrs.evolve(sized(name, prepare, weight.dtype, **sizes), tolerance=2e-2)

    if weight.codes.dim() == 3:
        grouped = partial(use, "int8_grouped_linear", _grouped)
        return [grouped(), grouped(experts=len(weight.codes), rows=96, columns=256)]
    product = partial(use, "int8_linear", _linear, static=weight.input_scale is not None)
    if embeds:
        return [product(embeds=True), use("int8_embed", _embed)]
    return [product(biased=False), product(biased=True)]


def _round(
    device: Device,
    after: str,
    columns: int = 4096,
    mixing: int = 1,
    step: float | None = None,
    added: bool = False,
    scale: torch.dtype | None = None,
    grouped: bool = False,
) -> Run:
    """It gives the values that the codes stand for, with the sum if there is one."""
    fixed: Any = {"input_scale": step, "input_offset": -11 * bool(step)}
    weight = ops.Int8Weight(
        None, noise(device, 1), 1, columns, device.settings.dtype, mixing, **fixed
    )
    x = noise(device, _TOKENS, columns * (1 + (after == "gate")))
    residual, factors = noise(device, *x.shape), noise(device, columns).to(scale or x.dtype)
    counts = torch.tensor([0, _TOKENS - 9, 9]).to(device.torch_device) if grouped else None

    def run() -> torch.Tensor:
        total = None
        if after == "norm":
            made, total = ops.round_norm(x, residual if added else None, factors, 1e-6, weight)
        else:
            made = (ops.round_gate if after == "gate" else ops.round_inputs)(x, weight, counts)
        own: Any
        codes, own = ops.codes_of(made, weight) if isinstance(made, torch.Tensor) else made
        values = codes.float() * (step or own.view(-1, 1)) * mixing**0.5
        return values if total is None else torch.stack([values, total.float()])

    return run


def _rounding(after: str, weight: ops.Int8Weight, **others: Any) -> list[Example]:
    # An operator may hold the step in 16 bits, and take only one that fits.
    is_short = (
        float(torch.tensor(step := weight.input_scale or 0, device="cpu").to(weight.dtype)) == step
    )
    sizes = {"columns": weight.columns, "mixing": weight.mixing, **others}
    sizes["step"] = weight.input_scale and (1 / 32 if is_short else 0.031)
    made = sized(f"round_{after}", partial(_round, after=after), weight.dtype, **sizes)
    return [attrs.evolve(made, tolerance=2e-2)]


def _norm_like(x: Any, residual: Any, scale: Any, _: float, weight: Any) -> list[Example]:
    return _rounding(
        "norm", weight, added=residual is not None, scale=getattr(scale, "dtype", None)
    )


def _rows_like(after: str, x: Any, weight: Any, counts: Any) -> list[Example]:
    return _rounding(after, weight, grouped=counts is not None)


_ROUNDINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("norm", "with a residual"): {"added": True},
    ("norm", "with a residual, static"): {"added": True, "step": 1 / 32},
    ("norm", "mixed"): {"mixing": 64},
    ("gate", "dynamic"): {"columns": 2048},
    ("inputs", "mixed, for experts"): {"mixing": 64, "grouped": True},
}

EXAMPLES = [
    *(
        Example(f"round_{after}", case, partial(_round, after=after, **sizes), tolerance=2e-2)
        for (after, case), sizes in _ROUNDINGS.items()
    ),
    Example("int8_linear", "dynamic, with a bias", partial(_linear, biased=True)),
    Example("int8_linear", "static", partial(_linear, static=True)),
    Example("int8_linear", "static, with a bias", partial(_linear, static=True, biased=True)),
    Example("int8_linear", "mixed", partial(_linear, mixing=64)),
    Example("int8_grouped_linear", "with an idle expert", _grouped),
    Example("int8_grouped_linear", "mixed", partial(_grouped, mixing=64)),
    Example("int8_embed", "mixed", partial(_embed, mixing=64)),
]

TRIALS = [
    Trial(ops.pack_int8, _like, readers=(ops.int8_linear, ops.int8_grouped_linear, ops.int8_embed)),
    Trial(ops.round_inputs, partial(_rows_like, "inputs")),
    Trial(ops.round_gate, partial(_rows_like, "gate")),
    Trial(ops.round_norm, _norm_like),
]
