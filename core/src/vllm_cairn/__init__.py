"""Cairn's core. A plugin imports this package and its modules without a leading underscore.

What is exported here imports neither torch nor vLLM, so a plugin's entry module may use it.
"""

from vllm_cairn.errors import StartupError
from vllm_cairn.hookspecs import DeviceOffer, Finding, hookimpl

__all__ = ["DeviceOffer", "Finding", "StartupError", "hookimpl"]
