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


def _capped(
    device: Device, heads: tuple[int, int] = (6, 2), width: int = 64
) -> Callable[[], Tensor]:
    query, key, value = (noise(device, _TOKENS, count, width) for count in (*heads, heads[1]))

    def run() -> Tensor:
        out, lse = ops.capped_attention(query, key, value, 0.2, 1.5)
        return torch.cat([out.float(), lse[..., None] / 4], dim=-1)

    return run


def _capped_like(query: Tensor, key: Tensor, *_: object) -> list[Example]:
    heads = query.shape[1], key.shape[1]
    return [sized("capped_attention", _capped, query.dtype, heads=heads, width=key.shape[2])]


EXAMPLES = [
    Example("add_sinks", "with padding", _add),
    Example("capped_attention", "grouped", _capped),
]
TRIALS = [Trial(ops.add_sinks, _like), Trial(ops.capped_attention, _capped_like)]
