"""vLLM's features that need a plugin. Importing this imports neither torch nor vLLM."""

import tomllib
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal

import attrs

__all__ = ["FEATURES", "Feature"]


@attrs.frozen
class Feature:
    """One way to ask for a feature. It is refused unless a plugin's `cairn_features` has `name`."""

    name: str
    what: str
    """What the user gave, for messages: a flag, a key, or a sort of model."""
    setting: str
    """A dotted path into `VllmConfig`, "env.NAME" for a variable, or "request.NAME"."""
    off: Sequence[object] = (False, 0, "")
    """The values, besides None and empty ones, that do not ask for it. An enum goes by its name."""
    contains: str = ""
    """What the value's text must contain as well."""
    remedy: str | None = None
    """The way to do without it, if that is not to start without `what`."""
    chosen_by_vllm: Literal["tuning", "need"] | None = None
    """Why vLLM sets it by itself for some models: for its GPU kernels, or because they need it."""


_TABLE = tomllib.loads((files(__package__) / "features.toml").read_text("utf-8"))

FEATURES = tuple(Feature(name, **way) for name, ways in _TABLE.items() for way in ways)
"""Every feature that a plugin can claim, once for each way of asking for it."""
