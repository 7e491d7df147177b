"""Which card is emulated."""

import os
from typing import Literal

from vllm_cairn import StartupError

_CHIPS = {"a2": "Ascend910B3", "a3": "Ascend910_9391"}


def card() -> Literal["a2", "a3"]:
    """Read at each call, so that a test can change it between engines."""
    name = os.environ.get("CAIRN_EMULATOR_CARD", "a2").strip().lower()
    if name not in _CHIPS:
        raise StartupError(f"CAIRN_EMULATOR_CARD is '{name}'.", "Set it to a2 or a3.")
    return "a3" if name == "a3" else "a2"


def cards_per_host() -> int:
    """Each of an A3's two dies counts as one."""
    return 16 if card() == "a3" else 8


def get_device_name(device_name: object = None) -> str:
    return f"emulated, not a card: {_CHIPS[card()]}"
