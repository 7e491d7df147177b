"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_cairn.checks import Example, Trial, noise, sized
from vllm_cairn.device import Device
from vllm_cairn_variants import ops

_TOKENS = 19


def _add(device: Device, heads: int = 6, width: int = 64) -> Callable[[], Tensor]:
    results, sinks = noise(device, _TOKENS, heads, width), noise(device, heads)
    lse = 2 * torch.randn(_TOKENS, heads)
    lse[-1] = torch.nan  # Padding.
    lse = lse.to(device.torch_device)

    def run() -> Tensor:
        ops.add_sinks(out := results.clone(), lse, sinks)
        return out

    return run


def _like(out: Tensor, *_: object) -> list[Example]:
    return [sized("add_sinks", _add, out.dtype, heads=out.shape[1], width=out.shape[2])]


EXAMPLES = [Example("add_sinks", "with padding", _add)]
TRIALS = [Trial(ops.add_sinks, _like)]
