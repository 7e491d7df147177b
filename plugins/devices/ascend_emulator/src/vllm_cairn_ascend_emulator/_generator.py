"""A card's random generator, which torch cannot make for a device that is written in Python."""

from typing import Any

import torch

_Own: Any = torch.Generator


class _Alike(type(_Own)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Own)


class Generator(_Own, metaclass=_Alike):  # type: ignore[misc]
    """It gives one of the host's, where the random operators run."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _Own("cpu" if torch.device(device).type == "npu" else device)
