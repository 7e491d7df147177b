"""Examples for `cairn check`, and what they are made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import SamplingParams

from vllm_cairn.device import Device
from vllm_cairn.ledger import Request
from vllm_cairn.step import Kind, Row


@attrs.frozen
class Example:
    """One use of an operation, whose result must not depend on the device.

    `prepare` puts the inputs on a device, and returns a function that runs the operation. torch
    is seeded before it is called. The device has room for 8 rows, 512 tokens and a length of 512.
    """

    operation: str
    case: str
    prepare: Callable[[Device], Callable[[], torch.Tensor]]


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
        elif weight.dim() == 1:
            weight += 0.2 * drawn
        else:
            weight.copy_(1.5 * drawn / weight.shape[-1] ** 0.5)
    return model.eval()
