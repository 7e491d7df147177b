"""Slots: classes that one package builds, and that another may replace without its knowing."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

__all__ = ["filled", "install_slots"]

_Slot = TypeVar("_Slot")

# One table per process: layers are built deep inside vLLM's models, which pass nothing down.
_fillings: dict[type, Callable[..., Any]] = {}


def filled(slot: type[_Slot]) -> Callable[..., _Slot]:
    """What to call in place of the class `slot`: a plugin's filling, or else the class itself."""
    return _fillings.get(slot, slot)


def install_slots(fillings: Mapping[type, Callable[..., Any]]) -> None:
    """Replace this process's fillings. The worker does it before it builds the model."""
    _fillings.clear()
    _fillings.update(fillings)
