"""What the formats' examples and start-up trials share."""

import torch

from vllm_cairn.checks import cut_down
from vllm_cairn.device import Device

__all__ = ["cut_down_groups", "idle_first"]

_ALIGNMENT = 256  # A device may choose its operator by whether this divides the columns.


def cut_down_groups(rows: int, columns: int, group: int) -> dict[str, int]:
    """`cut_down`, but one group stays one, several stay several, and a short one stays short."""
    sizes = cut_down(rows, columns)
    if group >= columns:
        kept = min(columns, sizes["columns"] // _ALIGNMENT * _ALIGNMENT + columns % _ALIGNMENT)
        return sizes | {"columns": kept, "group": kept}
    whole = max(2, sizes["columns"] // group)
    return sizes | {"columns": min(columns, whole * group + columns % group), "group": group}


def idle_first(device: Device, tokens: int, experts: int) -> torch.Tensor:
    """How many of the tokens each expert gets. The first of several gets none."""
    chosen = torch.randint(1, max(2, experts), (tokens,)) % experts
    return chosen.bincount(minlength=experts).to(device.torch_device)
