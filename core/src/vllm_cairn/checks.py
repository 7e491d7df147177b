"""What `cairn check` and a device's start-up trial run, and what that is made from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import SamplingParams

from vllm_cairn.collectives import Group
from vllm_cairn.device import Device
from vllm_cairn.kernels import Operation
from vllm_cairn.ledger import Request
from vllm_cairn.step import Kind, Row

__all__ = [
    "Example",
    "Scenario",
    "Trial",
    "cut_down",
    "noise",
    "random_model",
    "randomized",
    "row_over",
    "sized",
]


@attrs.frozen
class Example:
    """One use of an operation, whose result must not depend on the device.

    `prepare` puts the inputs on a device, and returns a function that runs the operation. torch
    is seeded before it is called. The device has room for 8 rows, 512 tokens and a length of 512.
    """

    operation: str
    case: str
    prepare: Callable[[Device], Callable[[], torch.Tensor]]

    dtype: torch.dtype | None = attrs.field(default=None, kw_only=True)
    """What `Settings.dtype` is while it runs, if that is not the engine's."""

    tolerance: float = attrs.field(default=0.0, kw_only=True)
    """The error that is allowed if the dtype's own limit is lower."""

    group: Group | None = attrs.field(default=None, kw_only=True)
    """The ranks that all run it at once, if it exchanges."""

    alone: Callable[[Device], Callable[[], torch.Tensor]] | None = attrs.field(
        default=None, kw_only=True
    )
    """For an exchange: like `prepare`, but it works this rank's result out without the others."""


@attrs.frozen
class Trial:
    """How to try the kernels of an `operation` at a model's own sizes.

    `examples` takes the arguments of a call, and returns examples of their widths and dtypes. It
    keeps no tensor, and each `case` states all that was taken over: a case is tried only once.

    If the operation packs weights, `readers` are those that use them. The examples run both, and
    the kernels of all pass or fail together.
    """

    operation: Operation[..., Any]
    examples: Callable[..., Iterable[Example]]
    readers: tuple[Operation[..., Any], ...] = ()


@attrs.frozen
class Scenario:
    """An engine that `cairn check` starts on a tiny model, and compares with transformers.

    The model is a `random_model` of `model_type`, by default a dense one, changed by `config`.
    `arguments` takes its folder, and returns more arguments for `vllm.LLM`. `evidence` names an
    operation or a counter in the worker's statistics, which shows that the feature was used. It is
    left out unless the plugins that it `needs` are in use.
    """

    name: str
    evidence: str
    model_type: str | None = None
    config: Mapping[str, Any] = attrs.Factory(dict)
    arguments: Callable[[str], Mapping[str, Any]] = lambda folder: {}
    needs: tuple[str, ...] = ()


def sized(
    operation: str, prepare: Callable[..., Any], dtype: torch.dtype, /, **sizes: object
) -> Example:
    """An example that is prepared by `prepare(device, **sizes)`, and whose case lists them."""
    case = ", ".join([str(dtype), *(f"{name} {size}" for name, size in sizes.items())])
    return Example(
        operation, case.replace("torch.", ""), lambda device: prepare(device, **sizes), dtype=dtype
    )


def cut_down(rows: int, columns: int) -> dict[str, int]:
    """The sizes of a matrix that is quick to try. The longer side and the alignments are kept."""
    short = min(rows, columns, 256 + min(rows, columns) % 64)
    return (
        {"rows": short, "columns": columns} if rows < columns else {"rows": rows, "columns": short}
    )


def noise(device: Device, *shape: int) -> torch.Tensor:
    """Normal values in the engine's dtype, drawn on the host so that all devices get the same."""
    return torch.randn(shape).to(device.settings.dtype).to(device.torch_device)


def row_over(blocks: Sequence[int], start: int, count: int) -> Row:
    """A prefill row of a request that owns these scheduler blocks."""
    length = start + count
    request = Request(
        id="",
        row=0,
        params=SamplingParams(),
        seed=0,
        prompt_length=length,
        arrival_length=length,
        length=length,
        computed=start,
        blocks=[np.array(blocks, np.int32)],
    )
    return Row(Kind.PREFILL, request, start, count)


def random_model(model_type: str, **config: Any) -> Any:
    """A `randomized` fp32 model of a transformers `model_type`."""
    made = AutoConfig.for_model(model_type, **config)
    with torch.random.fork_rng([]):  # `randomized` adds to a fresh model's vectors.
        torch.default_generator.manual_seed(0)
        return randomized(AutoModelForCausalLM.from_config(made, dtype=torch.float32))


@torch.no_grad()
def randomized(model: torch.nn.Module) -> Any:
    """`model` with seeded weights, under which a wrong cache entry or state changes the output.

    They are far larger than a fresh model's, so attention is sharp, and states fade slowly.
    """
    generator = torch.Generator().manual_seed(0)
    biases = [(name, each) for name, each in model.named_buffers() if name.endswith("_bias")]
    for name, weight in *model.named_parameters(), *biases:
        drawn = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.copy_(drawn - 3.5)
        elif name.endswith("_bias"):
            weight.copy_(0.2 * drawn)
        elif weight.dim() <= 1:
            weight += 0.2 * drawn
        else:
            weight.copy_(1.5 * drawn / weight.shape[-1] ** 0.5)
    return model.eval()
