"""Cairn's core. Its public names are those in the `__all__` of this package and of its modules.

What is exported here imports neither torch nor vLLM, so a plugin's entry module may use it.
"""

from vllm_cairn.errors import StartupError
from vllm_cairn.hookspecs import Command, DeviceOffer, Finding, Series, hookimpl

__all__ = ["Command", "DeviceOffer", "Finding", "Series", "StartupError", "hookimpl"]
